// Reduce and apply for long runs. Up to a warp owns a piece of one run, so all its values share
// their coefficients, and nothing goes through shared memory.
#pragma once

#include "cuda/reduce.cuh"
#include "norm/cuda/walk.cuh"

namespace ridgeline::norm {

/// One thread's share of a piece.
template <class E, int V>
class RowLane {
  using Pass = typename E::Pass;

 public:
  __device__ __forceinline__ RowLane(const RowSplit& split, int64_t piece)
      : lanes_(split.lanes), lane_(threadIdx.x & (lanes_ - 1)), index_(piece) {}

  /// Writes the piece's partial result, if it lies before `end`. The whole warp must call this.
  __device__ __forceinline__ void reduce(const E& elements, const RowSplit& split,
                                         int64_t end) const {
    using Total = typename Pass::Total;
    const Pass& pass = elements.pass;
    Total total{};
    if (index_ < end) {
      const RowPiece piece(pass.problem, split, V, index_);
      Tally<typename Pass::Real, 1> tally;
      reduce_packs<V>(elements, walk(piece), tally,
                      [&] { tally.lane[0] = pass.prior(piece.cell); });
      total = tally.template total<Total>(0);
      for_each_edge(piece, [&](int64_t at) {
        total = merge(total, total_of_edge(elements, tally.lane[0], at));
      });
    }
    total = cuda::reduce_lanes(total, lanes_);
    if (index_ < end && lane_ == 0) static_cast<Total*>(pass.partials)[index_] = total;
  }

  /// `summary_of(cell)` is called while the first loads are on their way.
  template <class SummaryOf>
  __device__ __forceinline__ void apply(const E& elements, const RowSplit& split,
                                        const SummaryOf& summary_of) const {
    const Pass& pass = elements.pass;
    const RowPiece piece(pass.problem, split, V, index_);
    Coefficients<typename Pass::Real> coefficients[1];
    apply_packs<V>(elements, walk(piece), coefficients, [&] {
      coefficients[0] = pass.coefficients(summary_of(piece.cell), piece.cell);
    });
    for_each_edge(piece, [&](int64_t at) { apply_to_edge(elements, coefficients[0], at); });
  }

 private:
  __device__ __forceinline__ Walk walk(const RowPiece& piece) const {
    return {piece.begin + lane_ * V, piece.end, lanes_ * V, kBatch * lanes_ * V};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_edge(const RowPiece& piece, const Visit& visit) const {
    const int edges = V > 1 && piece.owns_edges ? piece.run.edges() : 0;
#pragma unroll 1
    for (int i = lane_; i < edges; i += lanes_) visit(piece.run.edge(i));
  }

  int lanes_, lane_;
  int64_t index_;
};

template <class E, int V>
__global__ void __launch_bounds__(kThreads, E::kRowBlocks)
    reduce_rows(const __grid_constant__ typename E::Pass pass, const RowSplit split,
                int64_t pieces) {
  cuda::allow_next_kernel();
  const E elements{pass};
  RowLane<E, V>(split, cuda::lane_group(blockIdx.x, split.lanes)).reduce(elements, split, pieces);
}

template <class E, int V>
__global__ void __launch_bounds__(kThreads, E::kRowBlocks)
    apply_rows(const __grid_constant__ typename E::Pass pass, const RowSplit split,
               int64_t pieces) {
  const E elements{pass};
  // Backwards, because what the reduction read last is still in L2.
  const int64_t piece = cuda::lane_group(gridDim.x - 1 - blockIdx.x, split.lanes);
  if (piece >= pieces) return;
  RowLane<E, V>(split, piece).apply(elements, split, [&](Cell cell) {
    cuda::wait_for_previous_kernel();
    return pass.published(cell);
  });
}

}  // namespace ridgeline::norm
