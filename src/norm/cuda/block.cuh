// All stages at once for a small tensor, where launches cost more than the work. A block owns a
// statistic: its lanes share out the pieces as in `rows`, and read them a second time from cache.
#pragma once

#include "norm/cuda/merge.cuh"
#include "norm/cuda/rows.cuh"

namespace ridgeline::norm {

/// With one sample a block holds all the terms of its channels' gradients. A warp sums each.
template <class Pass>
__device__ __forceinline__ void finish_channels(const Pass& pass, int64_t first_channel) {
  const int64_t end = first_channel + pass.problem.group_size;
#pragma unroll 1
  for (int64_t channel = first_channel + threadIdx.x / cuda::kWarp; channel < end;
       channel += kThreads / cuda::kWarp) {
#pragma unroll 1
    for (int64_t job = channel; job < pass.finish_jobs(); job += pass.problem.channels) {
      const auto sums = reduce_terms(cuda::kWarp, pass.finish_terms(job),
                                     [&](int64_t term) { return pass.finish_term(job, term); });
      if (threadIdx.x % cuda::kWarp == 0) pass.finish(job, sums);
    }
  }
}

template <class E, class Pass = typename E::Pass>
__global__ void __launch_bounds__(kThreads, 2)
    normalise_in_block(const __grid_constant__ Pass pass, const RowSplit split, bool finishes) {
  using Lane = RowLane<E, kFullPack<typename E::Value>>;
  __shared__ typename Pass::Summary summary;
  cuda::allow_next_kernel();
  const E elements{pass};
  const StatisticParts parts(pass, blockIdx.x);
  const int64_t first = blockIdx.x * parts.count(), end = first + parts.count();
  const int at_once = kThreads / split.lanes;
  const int64_t own = cuda::lane_group(0, split.lanes);

#pragma unroll 1
  for (int64_t round = first; round < end; round += at_once) {
    Lane(split, round + own).reduce(elements, split, end);
  }
  __syncthreads();
  const auto total = reduce_terms(kThreads, parts.count(), parts);
  if (threadIdx.x == 0) {
    summary = pass.conclude(total, parts.first);
    pass.publish(summary, parts.first);
  }
  __syncthreads();
#pragma unroll 1
  for (int64_t piece = first + own; piece < end; piece += at_once) {
    Lane(split, piece).apply(elements, split, [&](Cell) { return summary; });
  }
  if constexpr (Pass::kBackward) {
    if (finishes) finish_channels(pass, parts.first.channel);
  }
}

}  // namespace ridgeline::norm
