// Kernels for layouts in which neighbouring values belong to different cells, as in channels-last.
#pragma once

#include "norm/cuda/column_tile.cuh"

namespace ridgeline::norm {

template <class E, int V, class Pass = typename E::Pass>
__global__ void __launch_bounds__(kThreads, E::kColumnBlocks)
    reduce_columns(const __grid_constant__ Pass pass, const __grid_constant__ ColumnSplit split) {
  cuda::allow_next_kernel();
  const ColumnTile<E, V> tile(pass, split, blockIdx.x);
  const auto total = tile.reduce(tile.interleaved_walk());
  if (tile.has_column()) tile.partial() = total;
}

template <class E, int V, class Pass = typename E::Pass>
__global__ void __launch_bounds__(kThreads, E::kColumnBlocks)
    apply_columns(const __grid_constant__ Pass pass, const __grid_constant__ ColumnSplit split) {
  // Backwards, because what the reduction read last is still in L2.
  const ColumnTile<E, V> tile(pass, split, gridDim.x - 1 - blockIdx.x);
  tile.apply(
      tile.contiguous_walk(), [] { cuda::wait_for_previous_kernel(); },
      [&] {
        const Cell cell = tile.cell();
        return pass.coefficients(pass.published(cell), cell);
      });
}

// All stages at once, where a tile holds whole statistics and is short enough to stay in cache.
template <class E, class Pass = typename E::Pass>
__global__ void __launch_bounds__(kThreads, E::kTileBlocks)
    normalise_tile(const __grid_constant__ Pass pass, const __grid_constant__ ColumnSplit split) {
  using Total = typename Pass::Total;
  __shared__ Total weighed[kThreads];
  cuda::allow_next_kernel();
  const ColumnTile<E, kFullPack<typename E::Value>> tile(pass, split, blockIdx.x);
  const Walk walk = tile.interleaved_walk();

  const Total own = tile.reduce(walk);
  const Cell cell = tile.cell();
  if (tile.has_column()) {
    if constexpr (Pass::kBackward) tile.partial() = own;
    weighed[threadIdx.x] = pass.weigh(own, cell);
  }

  tile.apply(
      walk, [] { __syncthreads(); },
      [&] {
        const auto columns = static_cast<int>(pass.problem.group_size * pass.problem.run);
        const auto summary = pass.conclude(merge_neighbours(weighed, threadIdx.x, columns), cell);
        if (Pass::kFinishesLast && threadIdx.x % columns == 0) pass.publish(summary, cell);
        return pass.coefficients(summary, cell);
      });
}

}  // namespace ridgeline::norm
