// Compiled once for each instruction set.
#include "norm/cpu/columns.h"
#include "norm/cpu/rows.h"

namespace ridgeline::norm {

using namespace RIDGELINE_ISA;

template <cpu::Isa kTarget, class AnyCall>
void run_kernels(const AnyCall& call, const CpuJob& job) {
  with_floating(call.problem.dtype, [&]<class T>(T) {
    with_pass<T>(call, job.stages, [&]<class Pass>(const Pass& pass) {
      if (job.plan.reads_columns) return Columns<T, Pass>(pass, job).run();
      Rows<T, Pass>(pass, job).run();
    });
  });
}

template void run_kernels<kIsa>(const ForwardCall&, const CpuJob&);
template void run_kernels<kIsa>(const BackwardCall&, const CpuJob&);

}  // namespace ridgeline::norm
