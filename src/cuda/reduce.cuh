// Pairwise reductions, in a fixed order, of any type that has `merge(a, b)` and whose value-
// initialised state is the identity.
#pragma once

#include <bit>
#include <cstdint>

#include "cuda/ptx.cuh"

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

/// A mailbox passes one value of floats between running blocks. It starts filled with this byte.
/// Every word says for itself whether it has arrived, which saves a counter's fence and round trip.
inline constexpr int kEmptyMailboxByte = 0xff;
inline constexpr std::uint32_t kEmptyMailboxWord = ~0U;

template <class Value>
__device__ __forceinline__ void post(Value* mailbox, Value value) {
  auto* to = reinterpret_cast<std::uint32_t*>(mailbox);
  const auto words = std::bit_cast<Words<Value>>(value);
  // The empty word is a NaN, and so is its neighbour.
  for (const std::uint32_t word : words.at) store_relaxed(to++, min(word, kEmptyMailboxWord - 1));
}

/// Waits for `count` mailboxes and merges them. A whole warp calls this, and its first thread gets
/// the result.
template <class Value>
__device__ __forceinline__ Value receive_all(const Value* mailboxes, int count) {
  constexpr int kAtOnce = 8;
  // A cooperative launch guarantees the senders. Should one still not come, fail rather than hang.
  int patience = 1 << 26;
  Value total{};
#pragma unroll 1
  for (int first = threadIdx.x % kWarp; first < count; first += kAtOnce * kWarp) {
    Words<Value> mail[kAtOnce] = {};
    for (bool complete = false; !complete;) {
      if (--patience == 0) __trap();
      complete = true;
      for (int i = 0; i < kAtOnce; ++i) {
        const auto* from = reinterpret_cast<const std::uint32_t*>(mailboxes + first + i * kWarp);
        for (std::uint32_t& word : mail[i].at) {
          if (first + i * kWarp < count) word = load_relaxed(from++);
        }
      }
      for (const Words<Value>& words : mail) {
        for (const std::uint32_t word : words.at) complete &= word != kEmptyMailboxWord;
      }
    }
    for (int i = 0; i < kAtOnce && first + i * kWarp < count; ++i) {
      total = merge(total, std::bit_cast<Value>(mail[i]));
    }
  }
  return reduce_lanes(total, kWarp);
}

}  // namespace ridgeline::cuda
