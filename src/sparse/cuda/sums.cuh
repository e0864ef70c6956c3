// A computing thread's share of a tile, which is the same for both engines.
#pragma once

#include <utility>

#include "sparse/cuda/epilogue.cuh"
#include "sparse/tiles.h"

namespace ridgeline::sparse {

template <int kValue>
using Index = std::integral_constant<int, kValue>;

/// A loop whose index can be a template argument.
template <int kCount, class Body>
__device__ __forceinline__ void unrolled(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(Index<kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

__device__ __forceinline__ int thread_in_group() { return threadIdx.x % kGroupThreads; }

template <class T, int kStep>
inline constexpr int kSelector = sizeof(T) == 1 ? 0 : kStep;

template <class T>
__device__ __forceinline__ std::uint32_t load_codes(const std::byte* block, int step,
                                                    int thread = thread_in_group()) {
  const int offset = BlockShape{sizeof(T)}.code_word(thread, step);
  return *reinterpret_cast<const std::uint32_t*>(block + offset);
}

/// Where a thread's first sum belongs.
struct Corner {
  int64_t row, token;
};

__device__ __forceinline__ Corner corner_of_thread(int64_t band, int64_t token) {
  return {band * kBandRows + thread_in_group() / 4 * 2, token + thread_in_group() % 4 * 2};
}

/// With few tokens, a trip to device memory after the last multiply would show in the total.
__device__ __forceinline__ void prefetch_terms(const Epilogue& epilogue, Corner corner) {
  if (corner.row >= epilogue.rows) return;
  if (epilogue.bias.data != nullptr) cuda::prefetch_to_l2(epilogue.bias.address(corner.row));
  if (epilogue.row_scale.data != nullptr)
    cuda::prefetch_to_l2(epilogue.row_scale.address(corner.row));
}

template <class T, int kBands, int kSums>
struct ThreadSums {
  Sum<T> of[kBands][kSums];

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kBands * kSums; ++i) of[i / kSums][i % kSums] = 0;
  }

  /// Each band moves down to the first place in turn, so the long epilogue is compiled once.
  __device__ __forceinline__ void store(const Epilogue& epilogue, Corner corner,
                                        int bands = kBands) {
#pragma unroll 1
    for (int band = 0; band < bands; ++band) {
      Finisher<T, kSums>(epilogue, of[0], corner.row + band * kBandRows, corner.token).run();
#pragma unroll
      for (int i = 0; i < (kBands - 1) * kSums; ++i)
        of[i / kSums][i % kSums] = of[i / kSums + 1][i % kSums];
    }
  }
};

}  // namespace ridgeline::sparse
