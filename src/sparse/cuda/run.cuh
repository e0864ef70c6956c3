// Each dtype's kernels are compiled in a file of their own, which includes this one.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "sparse/cuda/run.h"
#include "sparse/cuda/warp.cuh"
#include "sparse/cuda/warpgroup.cuh"

namespace ridgeline::sparse {

template <class T, int kTile>
void launch_tile(const Product& product, const Plan& plan, int device, void* stream) {
  constexpr Kernel k = kernel_of<T, kTile>();
  if constexpr (k.exists()) {
    cuda::Launcher launcher(device, stream, cuda::gpu(device).chains_launches());
    const cuda::Grid grid{plan.clusters * plan.cluster_blocks(), k.threads(), plan.shared_bytes,
                          plan.cluster_blocks()};
    if constexpr (k.engine == Engine::warp) {
      launcher.launch_early<warp_product<T, kTile>>(grid, product, plan);
    } else {
      const Tokens& input = product.input;
      const cuda::TensorMap tokens = cuda::map_rows(input.data, input.count, input.token_bytes(),
                                                    input.pitch, plan.box_tokens, device);
      launcher.launch_early<warpgroup_product<T, kTile>>(grid, tokens, product, plan);
    }
  }
}

template <class T, int... kTile>
constexpr auto list_launches(std::integer_sequence<int, kTile...>) {
  return std::array{launch_tile<T, kTile>...};
}

template <class T>
void run_on_gpu(const Product& product, const Plan& plan, int device, void* stream) {
  constexpr auto kLaunches = list_launches<T>(std::make_integer_sequence<int, kTiles.size()>{});
  kLaunches.at(plan.tile)(product, plan, device, stream);
}

}  // namespace ridgeline::sparse
