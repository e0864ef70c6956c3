// Reduce and apply for long runs. Up to a warp owns a piece of one run, so all its values share
// their coefficients, and nothing goes through shared memory.
#pragma once

#include "cuda/reduce.cuh"
#include "norm/cuda/walk.cuh"

namespace ridgeline::norm {

/// One thread's share of a piece.
template <class E, int V>
struct RowLane {
  int lanes, lane;
  int64_t index;

  __device__ __forceinline__ RowLane(const RowSplit& split, int64_t block)
      : lanes(split.lanes),
        lane(threadIdx.x & (lanes - 1)),
        index(cuda::lane_group(block, lanes)) {}

  __device__ __forceinline__ Walk walk(const RowPiece& piece) const {
    return {piece.begin + lane * V, piece.end, lanes * V, kBatch * lanes * V};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_stray(const RowPiece& piece, const Visit& visit) const {
    const int strays = V > 1 && piece.owns_strays ? piece.run.strays() : 0;
#pragma unroll 1
    for (int i = lane; i < strays; i += lanes) visit(piece.run.stray(i));
  }
};

template <class E, int V>
__global__ void __launch_bounds__(kThreads, E::kRowBlocks)
    reduce_rows(const __grid_constant__ typename E::Pass pass, const RowSplit split,
                int64_t pieces) {
  using Total = typename E::Pass::Total;
  cuda::allow_next_kernel();
  const E elements{pass};
  const RowLane<E, V> own(split, blockIdx.x);

  Total total{};
  if (own.index < pieces) {
    const RowPiece piece(pass.problem, split, V, own.index);
    Tally<typename E::Pass::Real, 1> tally;
    reduce_packs<V>(elements, own.walk(piece), tally,
                    [&] { tally.lane[0] = pass.prior(piece.cell); });
    total = tally.template total<Total>(0);
    own.for_each_stray(piece, [&](int64_t at) {
      total = merge(total, total_of_stray(elements, tally.lane[0], at));
    });
  }
  total = cuda::reduce_lanes(total, own.lanes);
  if (own.index < pieces && own.lane == 0) static_cast<Total*>(pass.partials)[own.index] = total;
}

template <class E, int V>
__global__ void __launch_bounds__(kThreads, E::kRowBlocks)
    apply_rows(const __grid_constant__ typename E::Pass pass, const RowSplit split,
               int64_t pieces) {
  const E elements{pass};
  // Backwards, because what the reduction read last is still in L2.
  const RowLane<E, V> own(split, gridDim.x - 1 - blockIdx.x);
  if (own.index >= pieces) return;

  const RowPiece piece(pass.problem, split, V, own.index);
  Coefficients<typename E::Pass::Real> coefficients[1];
  apply_packs<V>(elements, own.walk(piece), coefficients, [&] {
    cuda::wait_for_previous_kernel();
    coefficients[0] = pass.coefficients(pass.published(piece.cell), piece.cell);
  });
  own.for_each_stray(piece, [&](int64_t at) { apply_to_stray(elements, coefficients[0], at); });
}

}  // namespace ridgeline::norm
