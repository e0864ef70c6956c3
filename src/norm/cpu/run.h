#pragma once

#include "norm/call.h"
#include "norm/cpu/plan.h"
#include "ridgeline/context.h"

namespace ridgeline::norm {

struct CpuJob {
  const CpuPlan& plan;
  Stages stages;
  void* scratch;
  ThreadPool* threads;
};

void run_on_cpu(const ForwardCall& call, const CpuJob& job);
void run_on_cpu(const BackwardCall& call, const CpuJob& job);

/// Reduces, merges and applies. kernels.cpp defines it for each instruction set.
template <cpu::Isa kTarget, class AnyCall>
void run_kernels(const AnyCall& call, const CpuJob& job);

}  // namespace ridgeline::norm
