// Pairwise reductions, in a fixed order, of any type that has `merge(a, b)` and whose value-
// initialised state is the identity.
#pragma once

#include <bit>
#include <cstdint>

namespace ridgeline::cuda {

inline constexpr int kWarp = 32;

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

}  // namespace ridgeline::cuda
