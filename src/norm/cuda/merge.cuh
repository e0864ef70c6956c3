// The small kernel between reduce and apply. Its first blocks merge statistics and the rest do the
// pass's finishing jobs, so that the two cost one launch.
#pragma once

#include "cuda/reduce.cuh"
#include "norm/passes.h"
#include "norm/split.h"

namespace ridgeline::norm {

/// Small reductions, each shared by `lanes` threads: up to a warp, or a whole block.
struct Jobs {
  int64_t count = 0;
  int lanes = 1;

  RIDGELINE_INLINE int64_t blocks() const { return ceil_div(count * lanes, kThreads); }
};

/// The first thread of the job's lanes gets the result.
template <class Term>
__device__ __forceinline__ auto reduce_terms(int lanes, int64_t terms, const Term& term) {
  using Value = decltype(term(0));
  Value total{};
#pragma unroll 1
  for (int64_t first = threadIdx.x & (lanes - 1); first < terms; first += kBatch * lanes) {
    Value batch[kBatch] = {};
    for (int i = 0; i < kBatch; ++i) {
      // Clamped rather than skipped, so that no branch keeps the loads apart.
      const Value value = term(min(first + i * lanes, terms - 1));
      if (first + i * lanes < terms) batch[i] = value;
    }
    static_assert(kBatch == 4);
    total = merge(total, merge(merge(batch[0], batch[1]), merge(batch[2], batch[3])));
  }
  return lanes == kThreads ? cuda::reduce_block(total) : cuda::reduce_lanes(total, lanes);
}

template <class Pass>
__global__ void __launch_bounds__(kThreads)
    merge_and_finish(const __grid_constant__ Pass pass, const Jobs merging, const Jobs finishing) {
  cuda::allow_next_kernel();
  const bool merges = blockIdx.x < merging.blocks();
  const Jobs jobs = merges ? merging : finishing;
  const int64_t block = merges ? blockIdx.x : blockIdx.x - merging.blocks();
  const int64_t job = cuda::lane_group(block, jobs.lanes);
  const bool busy = job < jobs.count;
  const bool leads = busy && (threadIdx.x & (jobs.lanes - 1)) == 0;

  if (merges) {
    const StatisticParts parts(pass, job);
    cuda::wait_for_previous_kernel();
    // The next kernel waits for this one, so even a few instructions a part would show.
    const int64_t terms = busy ? parts.count() : 0;
    const auto as_it_is = [&](int64_t part) { return parts.totals[part]; };
    const auto total = pass.needs_weighing() ? reduce_terms(jobs.lanes, terms, parts)
                                             : reduce_terms(jobs.lanes, terms, as_it_is);
    if (leads) pass.publish(pass.conclude(total, parts.first), parts.first);
  } else {
    cuda::wait_for_previous_kernel();
    const auto sums = reduce_terms(jobs.lanes, busy ? pass.finish_terms(job) : 0,
                                   [&](int64_t term) { return pass.finish_term(job, term); });
    if (leads) pass.finish(job, sums);
  }
}

}  // namespace ridgeline::norm
