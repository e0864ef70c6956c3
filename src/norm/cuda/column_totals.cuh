// From the tallies of the threads that stream a tile, to one total for each of its columns.
#pragma once

#include "cuda/reduce.cuh"
#include "norm/cuda/elements.cuh"

namespace ridgeline::norm {

/// As many threads as the block can spare, its helpers, merge a column's rows.
template <int kBlock, int V>
class ColumnHelpers {
 public:
  __device__ __forceinline__ ColumnHelpers(int columns, unsigned thread)
      : thread_(thread), bits_(helper_bits(columns)), busy_(column() < columns) {}

  __device__ __forceinline__ int column() const { return thread_ >> bits_; }
  /// Whether this thread gets its column's total.
  __device__ __forceinline__ bool leads() const { return busy_ && helper() == 0; }

  /// The whole block must call this.
  template <class Total, int kPitch, class A>
  __device__ __forceinline__ Total gather(const Tally<A, V>& tally, Total (*shared)[kPitch],
                                          int tile_packs, int tile_rows) const {
    for (int i = 0; i < V; ++i) shared[i][thread_] = tally.template total<Total>(i);
    __syncthreads();
    Total total{};
    if (busy_) {
#pragma unroll 2
      for (int row = helper(); row < tile_rows; row += 1 << bits_) {
        total = merge(total, shared[column() % V][row * tile_packs + column() / V]);
      }
    }
    return cuda::reduce_lanes(total, 1 << bits_);
  }

 private:
  static __device__ __forceinline__ int helper_bits(int columns) {
    return min(5, __clz(columns - 1) - __clz(kBlock - 1));
  }

  __device__ __forceinline__ int helper() const { return thread_ & ((1 << bits_) - 1); }

  unsigned thread_;
  int bits_;
  bool busy_;
};

/// The merged totals of the statistic that `column` is one of the `columns` of.
template <class Total>
__device__ __forceinline__ Total merge_neighbours(const Total* weighed, int column, int columns) {
  const Total* first = weighed + column / columns * columns;
  Total total = first[0];
#pragma unroll 1
  for (int i = 1; i < columns; ++i) total = merge(total, first[i]);
  return total;
}

}  // namespace ridgeline::norm
