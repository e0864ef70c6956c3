// What host code without CUDA headers may ask of the GPU. Defined only where `kBuilt` is true.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

#include "core/gpu.h"
#include "core/layout.h"

namespace ridgeline::cuda {

inline constexpr bool kBuilt = RIDGELINE_HAS_CUDA;

const Gpu& describe_gpu(int device);
std::string describe_devices();

void copy(const StridedCopy& copy, int device, void* stream);

/// The device's seconds for what `work` launches, just after `scratch` has gone through the cache.
double time_cold(const std::function<void()>& work, void* scratch, std::size_t scratch_bytes,
                 int device, void* stream);

void push_range(const char* name);
void pop_range();

/// Throws if the device is missing, or this build has no code for it.
inline const Gpu& gpu([[maybe_unused]] int device) {
  if constexpr (kBuilt) return describe_gpu(device);
  throw std::runtime_error(
      "ridgeline was built without nvcc, so it cannot run on CUDA tensors: install it again on "
      "this machine, with `pip install --force-reinstall --no-deps --no-cache-dir`");
}

}  // namespace ridgeline::cuda
