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
    run(grid, grid.cluster_blocks, false, [&] { kernel(args...); });
  }

  /// One block for each multiprocessor, which is all that such kernels have room for.
  template <auto kernel, class... Args>
  bool launch_together(Grid grid, const Args&... args) {
    if (grid.blocks > gpu(device_).multiprocessors - simulator::withheld_multiprocessors) {
      return false;
    }
    run(grid, static_cast<int>(grid.blocks), true, [&] { kernel(args...); });
    return true;
  }

  template <auto kernel, class... Args>
  void launch_early(Grid grid, const Args&... args) {
    early_ = true;
    launch(kernel, grid, args...);
  }

 private:
  void run(Grid grid, int together, bool cooperative, const simulator::Action& kernel) const {
    if (grid.shared_bytes > gpu(device_).shared_bytes - 1024) {
      throw std::runtime_error("too much shared memory");
    }
    simulator::run_grid(
        {grid.blocks, grid.threads, grid.shared_bytes, together, cooperative, early_}, kernel);
  }

  int device_;
  bool early_ = false;
};

}  // namespace ridgeline::cuda
