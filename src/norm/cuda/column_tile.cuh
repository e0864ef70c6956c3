// A block's tile of columns. Each thread has two roles: it streams one pack column down the rows,
// and the first `columns` threads each look after one element column: its cell, its coefficients,
// its total, and its edge elements at the ends of the slab.
#pragma once

#include "norm/cuda/column_coefficients.cuh"
#include "norm/cuda/column_totals.cuh"
#include "norm/cuda/walk.cuh"

namespace ridgeline::norm {

template <class E, int V>
class ColumnTile {
  using Pass = typename E::Pass;
  using A = typename Pass::Real;
  using Total = typename Pass::Total;
  using Shared = ColumnCoefficients<Pass, V>;
  static constexpr int kMaxColumns = kMaxTilePacks * V;
  static_assert(kMaxColumns <= kThreads, "a thread per column");

 public:
  /// Neighbouring blocks take neighbouring tiles, so that together they read whole rows.
  __device__ __forceinline__ ColumnTile(const Pass& pass, const ColumnSplit& split, unsigned block)
      : pass_(pass),
        split_(split),
        elements_{pass},
        slab_(block / split.tiles % pass.problem.slabs),
        share_(block / split.tiles / pass.problem.slabs),
        first_pack_(block % split.tiles * split.tile_packs),
        packs_(static_cast<int>(min(int64_t{split.tile_packs}, split.period - first_pack_))),
        span_(slab_ * pass.problem.slab_size(), pass.problem.slab_size(), V) {}

  __device__ __forceinline__ bool has_column() const { return threadIdx.x < packs_ * V; }

  __device__ __forceinline__ Cell cell() const {
    return pass_.problem.cell_of_column(slab_, column_in_slab());
  }

  /// Where this thread's column has its partial result.
  __device__ __forceinline__ Total& partial() const {
    const Problem& problem = pass_.problem;
    const int64_t copy = folded_column() / problem.width;
    const int64_t part =
        (int64_t{share_} * split_.fold + copy) * problem.run + column_in_slab() % problem.run;
    return static_cast<Total*>(pass_.partials)[problem.index_of(cell()) * pass_.parts + part];
  }

  /// The shares take turns by the batch, so the whole grid sweeps each slab from front to back.
  __device__ __forceinline__ Walk interleaved_walk() const {
    return walk(share_, split_.shares, span_.tail);
  }

  __device__ __forceinline__ Walk contiguous_walk() const {
    const int64_t end = span_.body + (share_ + 1) * split_.share_batches * kBatch * row_stride();
    return walk(share_ * split_.share_batches, 1, min(end, span_.tail));
  }

  /// Returns the total of this thread's column. The whole block must call this.
  __device__ __forceinline__ Total reduce(const Walk& walk) const {
    Tally<A, V> tally;
    reduce_packs<V>(elements_, walk, tally, [&] {
      if constexpr (Pass::kBackward) spread([&] { return pass_.prior(cell()); }, tally.lane);
    });
    Total total = gather(tally);
    for_each_edge([&](int64_t at) {
      const auto prior = Pass::kBackward ? own_coefficients() : Coefficients<A>{};
      total = merge(total, total_of_edge(elements_, prior, at));
    });
    return total;
  }

  /// `coefficients` gives those of this thread's column. The whole block must call this.
  template <class Prepare, class Get>
  __device__ __forceinline__ void apply(const Walk& walk, const Prepare& prepare,
                                        const Get& coefficients) const {
    Coefficients<A> lanes[V];
    apply_packs<V>(elements_, walk, lanes, [&] {
      prepare();
      spread(coefficients, lanes);
    });
    for_each_edge([&](int64_t at) { apply_to_edge(elements_, own_coefficients(), at); });
  }

 private:
  __device__ __forceinline__ int pack_column() const { return threadIdx.x % split_.tile_packs; }
  __device__ __forceinline__ int64_t folded_column() const { return first_pack_ * V + threadIdx.x; }
  __device__ __forceinline__ int64_t row_stride() const {
    return split_.tile_rows * split_.period * V;
  }

  __device__ __forceinline__ int64_t column_in_slab() const {
    return (span_.body - span_.begin + folded_column()) % pass_.problem.width;
  }

  __device__ __forceinline__ Walk walk(int64_t first_batch, int64_t every, int64_t end) const {
    const int row = threadIdx.x / split_.tile_packs;
    const bool idle = row >= split_.tile_rows || pack_column() >= packs_;
    const int64_t batch = kBatch * row_stride();
    const int64_t begin = span_.body + (row * split_.period + first_pack_ + pack_column()) * V;
    return {begin + first_batch * batch, idle ? 0 : end, row_stride(), every * batch};
  }

  // Edge elements continue the matrix. Those in front end row -1, and the others follow its end.
  template <class Visit>
  __device__ __forceinline__ void for_each_edge(const Visit& visit) const {
    if (V == 1 || split_.fold == 1 || share_ > 0 || !has_column()) return;
    const int64_t row = split_.period * V;
    const int64_t top = span_.body + folded_column();
    const int64_t last = top + (span_.tail - span_.body) / row * row;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const int64_t at = side == 0 ? top - row : last;
      if (side == 0 ? at >= span_.begin : at >= span_.tail && at < span_.end) visit(at);
    }
  }

  __device__ __forceinline__ Coefficients<A> own_coefficients() const {
    return Shared().get(threadIdx.x);
  }

  // From the threads that look after the columns to those that stream them.
  template <class Get>
  __device__ __forceinline__ void spread(const Get& get, Coefficients<A> (&lanes)[V]) const {
    if (has_column()) Shared().set(threadIdx.x, get());
    __syncthreads();
    Shared().get_pack(pack_column(), lanes);
  }

  // The other way.
  __device__ __forceinline__ Total gather(const Tally<A, V>& tally) const {
    __shared__ Total by_thread[V][kThreads + 1];
    __shared__ Total totals[kMaxColumns];
    const ColumnHelpers<kThreads, V> helpers(packs_ * V, threadIdx.x);
    const Total total =
        helpers.gather(tally, by_thread, static_cast<int>(split_.tile_packs), split_.tile_rows);
    if (helpers.leads()) totals[helpers.column()] = total;
    __syncthreads();
    return has_column() ? totals[threadIdx.x] : Total{};
  }

  const Pass& pass_;
  const ColumnSplit& split_;
  E elements_;
  unsigned slab_, share_;
  int64_t first_pack_;
  int packs_;
  Span span_;
};

}  // namespace ridgeline::norm
