#include "norm/cpu/run.h"

#include "cpu/parallel.h"
#include "norm/cpu/merge.h"

namespace ridgeline::norm {
namespace {

template <class Pass>
void finish(const Pass& pass, ThreadPool* threads) {
  const int64_t cost = pass.finish_terms(0) * kMergeCost;
  cpu::for_each_task(threads, pass.finish_jobs(), cost, [&](int64_t job) {
    pass.finish(job, merge_pairwise(0, pass.finish_terms(job),
                                    [&](int64_t term) { return pass.finish_term(job, term); }));
  });
}

template <class AnyCall>
void run(const AnyCall& call, const CpuJob& job) {
  cpu::with_isa(job.plan.isa, [&](auto isa) { run_kernels<isa()>(call, job); });
  with_floating(call.problem.dtype, [&]<class T>(T) {
    with_pass<T>(call, job.stages, [&](const auto& pass) { finish(pass, job.threads); });
  });
}

}  // namespace

void run_on_cpu(const ForwardCall& call, const CpuJob& job) {
  if (call.mask != nullptr) {
    cpu::for_each_range(
        job.threads, mask_bytes(call.problem.size(), call.problem.dtype), 1,
        [&](int64_t begin, int64_t end) { std::fill(call.mask + begin, call.mask + end, 0); });
  }
  run(call, job);
}

void run_on_cpu(const BackwardCall& call, const CpuJob& job) { run(call, job); }

}  // namespace ridgeline::norm
