#pragma once

#include "norm/call.h"
#include "ridgeline/context.h"

namespace ridgeline::norm {

/// Partial results per cell. They depend on the problem alone, and so do the results' bits.
int64_t cpu_parts(const Problem& problem);

const char* cpu_strategy(const Problem& problem);

void run_on_cpu(const ForwardCall& call, Stages stages, ThreadPool* threads);
void run_on_cpu(const BackwardCall& call, Stages stages, ThreadPool* threads);

}  // namespace ridgeline::norm
