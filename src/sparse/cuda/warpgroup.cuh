// The product on Hopper. One thread keeps a ring of stages filled, and one or two warpgroups
// multiply from it. A block stays for many tiles, so the ring fills while the last one is stored.
#pragma once

#include "sparse/cuda/loader.cuh"
#include "sparse/cuda/multiplier.cuh"

namespace ridgeline::sparse {

template <class T, int kTile>
__global__ void __launch_bounds__(kTiles[kTile].threads(), kTiles[kTile].resident())
    warpgroup_product(const __grid_constant__ cuda::TensorMap tokens,
                      const __grid_constant__ Product product, const __grid_constant__ Plan plan) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr Kernel k = kernel_of<T, kTile>();
  // Three warpgroups start with 168 registers a thread.
  constexpr int kLoadingRegisters = k.thread_sums() > 192 ? 24 : 40;
  constexpr int kComputingRegisters = (3 * 168 - kLoadingRegisters) / 2;
  const Schedule schedule(product, plan, k);
  // The shuffle tells the compiler that a warp agrees, so addresses stay in uniform registers.
  const int warp = __shfl_sync(~0U, threadIdx.x / cuda::kWarp, 0);
  if (warp >= k.computing_threads() / cuda::kWarp) {
    if constexpr (k.groups > 1) cuda::shrink_registers<kLoadingRegisters>();
    if (warp == k.computing_threads() / cuda::kWarp && cuda::elect_one()) {
      Loader<T, kTile>(schedule, tokens).run();
    }
  } else {
    if constexpr (k.groups > 1) cuda::grow_registers<kComputingRegisters>();
    Multiplier<T, kTile>(schedule, warp / (kGroupThreads / cuda::kWarp)).run();
  }
#else
  __trap();
#endif
}

}  // namespace ridgeline::sparse
