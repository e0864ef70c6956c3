// Each device's kernels. A call has a width, and forward's also has rows.
#pragma once

#include "cpu/isa.h"
#include "ridgeline/context.h"
#include "row_norm/plan.h"

namespace ridgeline::row_norm {

void run_on_gpu(const ForwardCall& call, const Plan& plan, int device, void* stream);

/// `row_sums` has room for two values a row, if the strategy is `split`.
void run_on_gpu(const BackwardCall& call, const Plan& plan, void* row_sums, int device,
                void* stream);

/// cpu/kernels.cpp defines it for each instruction set.
template <cpu::Isa kTarget, class AnyCall>
void run_on_cpu(const AnyCall& call, ThreadPool* threads);

}  // namespace ridgeline::row_norm
