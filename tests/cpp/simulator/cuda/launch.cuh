#pragma once

#include <stdexcept>

#include "cuda/grid.h"
#include "cuda/ptx.cuh"
#include "cuda/runtime.h"

namespace ridgeline::cuda {

class Launcher {
 public:
  Launcher(int device, void* /*stream*/, bool /*chained*/) : device_(device) {}

  static void fill(void* data, int byte, int64_t bytes) { std::memset(data, byte, bytes); }

  template <class T>
  static T fetch(const T* on_device) {
    return *on_device;
  }

  template <class... Params, class... Args>
  void launch(void (*kernel)(Params...), Grid grid, const Args&... args) {
    if (grid.shared_bytes > gpu(device_).shared_bytes - 1024) {
      throw std::runtime_error("too much shared memory");
    }
    simulator::run_grid(grid.blocks, grid.threads, grid.shared_bytes, grid.cluster_blocks,
                        [&] { kernel(args...); });
  }

  template <auto kernel, class... Args>
  void launch_early(Grid grid, const Args&... args) {
    launch(kernel, grid, args...);
  }

 private:
  int device_;
};

}  // namespace ridgeline::cuda
