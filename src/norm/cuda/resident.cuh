// All stages at once, where a statistic is one run that fits in a block's shared memory.
#pragma once

#include "cuda/reduce.cuh"
#include "norm/cuda/resident_tile.cuh"

namespace ridgeline::norm {

template <class E, class Pass = typename E::Pass>
__global__ void __launch_bounds__(kThreads, E::kMayMask ? 3 : 4)
    normalise_run(const __grid_constant__ Pass pass, const __grid_constant__ RowSplit split,
                  bool finishes) {
  using Total = typename Pass::Total;
  __shared__ Coefficients<float> coefficients;
  cuda::allow_next_kernel();
  const E elements{pass};
  const ResidentTile<E> tile(elements, split, 0);
  const RowPiece piece(pass.problem, split, kFullPack<typename E::Value>, blockIdx.x);
  const Edge edge = Edge::of(piece, threadIdx.x);

  tile.fetch_from(Extent::of(piece), 0);
  cuda::close_copy_group();
  const Coefficients<float> prior = pass.prior(piece.cell);
  Total total = edge.present ? total_of_edge(elements, prior, edge.at) : Total{};
  cuda::wait_for_copy_groups(0);
  total = cuda::reduce_block(merge(total, tile.reduce(Extent::of(piece), prior)));

  if (threadIdx.x == 0) {
    const auto summary = pass.conclude(pass.weigh(total, piece.cell), piece.cell);
    coefficients = pass.coefficients(summary, piece.cell);
    if constexpr (Pass::kBackward) static_cast<Total*>(pass.partials)[blockIdx.x] = total;
    if constexpr (Pass::kFinishesLast) pass.publish(summary, piece.cell);
  }
  __syncthreads();
  tile.apply_and_refill(Extent::of(piece), coefficients, {});
  if (edge.present) apply_to_edge(elements, coefficients, edge.at);

  if (Pass::kBackward && finishes && threadIdx.x == 0) {
#pragma unroll 1
    for (int64_t job = blockIdx.x; job < pass.finish_jobs(); job += gridDim.x) {
      pass.finish(job, pass.finish_term(job, 0));
    }
  }
}

}  // namespace ridgeline::norm
