#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <stdexcept>

#include "core/portable.h"
#include "core/text.h"
#include "cuda/grid.h"

namespace ridgeline::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(concat("ridgeline: ", action, " failed: ", cudaGetErrorString(status)));
}

/// Makes a device current until the end of the scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "finding the current device");
    if (previous_ != device_) check(cudaSetDevice(device_), "selecting a device");
  }
  ~DeviceScope() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

/// The launches of one op. With `chained`, each kernel after the first may start before the one
/// ahead has finished, and must call `wait_for_previous_kernel` before it reads that one's results.
class Launcher {
 public:
  Launcher(int device, void* stream, bool chained)
      : scope_(device),
        device_(device),
        stream_(static_cast<cudaStream_t>(stream)),
        chained_(chained) {}

  void fill(void* data, int byte, int64_t bytes) {
    check(cudaMemsetAsync(data, byte, bytes, stream_), "clearing memory");
    follows_kernel_ = false;
  }

  template <class... Params, class... Args>
  void launch(void (*kernel)(Params...), Grid grid, const Args&... args) {
    cudaLaunchAttribute attribute{cudaLaunchAttributeProgrammaticStreamSerialization};
    attribute.val.programmaticStreamSerializationAllowed = 1;
    check(submit(kernel, grid, chained_ && follows_kernel_ ? &attribute : nullptr, args...),
          "launching a kernel");
  }

  /// For a kernel that touches no global memory before `wait_for_previous_kernel`. With `chained`
  /// it sets itself up during the end of whatever kernel is ahead of it, even another op's.
  template <auto kernel, class... Args>
  void launch_early(Grid grid, const Args&... args) {
    allow_all_shared_memory<kernel>();
    follows_kernel_ = true;
    launch(kernel, grid, args...);
  }

  /// Waits for the stream.
  template <class T>
  T fetch(const T* on_device) {
    T value;
    check(cudaMemcpyAsync(&value, on_device, sizeof(T), cudaMemcpyDeviceToHost, stream_),
          "reading a result");
    check(cudaStreamSynchronize(stream_), "waiting for the device");
    return value;
  }

  /// For blocks that wait for each other. Returns false, with nothing launched, if they cannot all
  /// run at once, as when this process has been given only a part of the card.
  template <auto kernel, class... Args>
  bool launch_together(Grid grid, const Args&... args) {
    allow_all_shared_memory<kernel>();
    cudaLaunchAttribute attribute{cudaLaunchAttributeCooperative};
    attribute.val.cooperative = 1;
    const cudaError_t status = submit(kernel, grid, &attribute, args...);
    if (status == cudaErrorCooperativeLaunchTooLarge) {
      cudaGetLastError();
      return false;
    }
    check(status, "launching a cooperative kernel");
    return true;
  }

 private:
  // Always the most, so that threads with different needs cannot undo each other's setting.
  template <auto kernel>
  void allow_all_shared_memory() const {
    static thread_local int done_for = -1;
    if (done_for == device_) return;
    int most = 0;
    cudaFuncAttributes code{};
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device_),
          "querying a device");
    check(cudaFuncGetAttributes(&code, kernel), "loading a kernel");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               most - static_cast<int>(code.sharedSizeBytes)),
          "raising a kernel's shared memory");
    done_for = device_;
  }

  template <class... Params, class... Args>
  cudaError_t submit(void (*kernel)(Params...), Grid grid, cudaLaunchAttribute* attribute,
                     const Args&... args) {
    if (grid.blocks == 0) return cudaSuccess;
    if (grid.blocks > INT_MAX) return cudaErrorInvalidConfiguration;
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (attribute != nullptr) attributes[count++] = *attribute;
    if (grid.cluster_blocks > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
    }
    const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                    .blockDim = dim3(grid.threads),
                                    .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                    .stream = stream_,
                                    .attrs = attributes,
                                    .numAttrs = count};
    const cudaError_t status = cudaLaunchKernelEx(&config, kernel, args...);
    follows_kernel_ = status == cudaSuccess;
    return status;
  }

  DeviceScope scope_;
  int device_;
  cudaStream_t stream_;
  bool chained_;
  bool follows_kernel_ = false;
};

}  // namespace ridgeline::cuda
