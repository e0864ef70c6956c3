// Pairwise reductions, in a fixed order, of any type that has `merge(a, b)` and whose value-
// initialised state is the identity.
#pragma once

#include <bit>
#include <cstdint>

#include "cuda/grid.h"

namespace ridgeline::cuda {

/// Which group of `lanes` threads, a power of two, this thread is in when `block` is its block.
__device__ __forceinline__ int64_t lane_group(int64_t block, int lanes) {
  return (block * blockDim.x + threadIdx.x) >> (__ffs(lanes) - 1);
}

template <class Value>
struct Words {
  static constexpr int kCount = sizeof(Value) / 4;
  std::uint32_t at[kCount];
};

/// Merges over each `lanes` neighbouring threads, a power of two up to a warp. The first of them
/// gets the result. The whole warp must call this.
template <class Value>
__device__ __forceinline__ Value reduce_lanes(Value value, int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    auto words = std::bit_cast<Words<Value>>(value);
    for (auto& word : words.at) word = __shfl_xor_sync(~0U, word, distance);
    value = merge(value, std::bit_cast<Value>(words));
  }
  return value;
}

/// The first thread gets the result. The block is a power of two of warps, and must pass a barrier
/// between two calls.
template <class Value>
__device__ __forceinline__ Value reduce_block(Value value) {
  __shared__ Value of_warp[kWarp];
  const int warps = blockDim.x / kWarp;
  value = reduce_lanes(value, kWarp);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return threadIdx.x < kWarp ? reduce_lanes(of_warp[threadIdx.x & (warps - 1)], warps) : value;
}

/// This thread's place among `Lanes`.
struct Lane {
  __device__ __forceinline__ explicit Lane(Lanes lanes)
      : count(1 << lanes.bits),
        index(static_cast<int>(threadIdx.x >> lanes.first_bit) & (count - 1)),
        groups(static_cast<int>(blockDim.x >> lanes.bits)),
        group(static_cast<int>(threadIdx.x >> lanes.bits >> lanes.first_bit << lanes.first_bit |
                               (threadIdx.x & ((1U << lanes.first_bit) - 1)))) {}

  int count, index, groups, group;
};

/// Adds up each of `values` over a group, all of whose threads get the same bits. The whole block
/// must call this. `shared` has room for N values a thread, and needs a barrier before it is
/// reused.
template <class A, int N>
__device__ __forceinline__ void sum_lanes(A (&values)[N], Lanes lanes, A* shared) {
  const int least = 1 << lanes.first_bit, beyond = least << lanes.bits;
#pragma unroll 1
  for (int distance = least; distance < min(beyond, kWarp); distance *= 2) {
    for (A& value : values) value += __shfl_xor_sync(~0U, value, distance);
  }
  if (beyond <= kWarp) return;
  for (int i = 0; i < N; ++i) shared[i * blockDim.x + threadIdx.x] = values[i];
  __syncthreads();
  const int step = max(least, kWarp);
  const A* first = shared + (threadIdx.x & ~(beyond - step));
  for (A& value : values) value = 0;
#pragma unroll 2
  for (int other = 0; other < beyond; other += step) {
    for (int i = 0; i < N; ++i) values[i] += first[i * blockDim.x + other];
  }
}

}  // namespace ridgeline::cuda
