// Test memory on either device: poisoned, of exactly the size asked for, between two guard bands.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <vector>

#include "cuda/runtime.h"
#include "ridgeline/context.h"
#include "ridgeline/tensor.h"

#if RIDGELINE_HAS_CUDA
#include <cuda_runtime.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace ridgeline {

inline bool has_gpu() {
  int count = 0;
#if RIDGELINE_HAS_CUDA
  if (cudaGetDeviceCount(&count) != cudaSuccess) return false;
#endif
  return count > 0;
}

template <class T>
class Buffer {
 public:
  Buffer(Device device, std::size_t count) : device_(device), host_(count + 2 * kGuard) {
    std::memset(static_cast<void*>(host_.data()), kPoison, bytes());
#if RIDGELINE_HAS_CUDA
    if (device.type == DeviceType::cuda) {
      EXPECT_EQ(cudaMalloc(&gpu_, bytes()), cudaSuccess);
    }
#endif
    transfer(true);
    forbid_guards(true);
  }

  Buffer(Device device, const std::vector<T>& values) : Buffer(device, values.size()) {
    std::ranges::copy(values, host_.begin() + kGuard);
    transfer(true);
  }

  ~Buffer() {
    transfer(false);
    forbid_guards(false);
    const std::vector<unsigned char> intact(kGuard * sizeof(T), kPoison);
    EXPECT_EQ(std::memcmp(host_.data(), intact.data(), intact.size()), 0) << "underrun";
    EXPECT_EQ(std::memcmp(&*(host_.end() - kGuard), intact.data(), intact.size()), 0) << "overrun";
#if RIDGELINE_HAS_CUDA
    if (gpu_ != nullptr) cudaFree(gpu_);
#endif
  }

  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  T* data() { return (gpu_ != nullptr ? gpu_ : host_.data()) + kGuard; }

  TensorView view(DType dtype, const Dims& sizes, const Dims& strides) {
    return {data(), dtype, sizes, strides, device_};
  }

  std::vector<T> values() {
    transfer(false);
    return {host_.begin() + kGuard, host_.end() - kGuard};
  }

 private:
  static constexpr std::ptrdiff_t kGuard = 256;
  static constexpr int kPoison = 0xff;  // a NaN in every floating type

  std::size_t bytes() const { return host_.size() * sizeof(T); }

  // So that AddressSanitizer sees a stray read as well.
  void forbid_guards([[maybe_unused]] bool forbidden) {
#ifdef __SANITIZE_ADDRESS__
#ifndef RIDGELINE_SIMULATED  // whose device memory is the host's
    if (gpu_ != nullptr) return;
#endif
    const auto mark = forbidden ? __asan_poison_memory_region : __asan_unpoison_memory_region;
    mark(data() - kGuard, kGuard * sizeof(T));
    mark(data() + host_.size() - 2 * kGuard, kGuard * sizeof(T));
#endif
  }

  void transfer([[maybe_unused]] bool to_gpu) {
#if RIDGELINE_HAS_CUDA
    if (gpu_ == nullptr) return;
    forbid_guards(false);
    EXPECT_EQ(cudaMemcpy(to_gpu ? gpu_ : host_.data(), to_gpu ? host_.data() : gpu_, bytes(),
                         cudaMemcpyDefault),
              cudaSuccess);
    forbid_guards(true);
#endif
  }

  Device device_;
  std::vector<T> host_;
  T* gpu_ = nullptr;
};

template <class Run>
void with_workspace(Device device, std::size_t bytes, const Run& run, int reserved_sms = 0) {
  Buffer<std::uint8_t> workspace(device, bytes);
  run({.workspace = workspace.data(), .workspace_bytes = bytes, .reserved_sms = reserved_sms});
}

/// The parameter is a GPU plan, or "cpu".
class OnDevice : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (std::string_view(GetParam()) == "cpu") return;
    if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
    device_.type = DeviceType::cuda;
#ifdef RIDGELINE_SIMULATED
    device_.index = 2;  // the one with the most multiprocessors
#endif
    setenv("RIDGELINE_PLAN", GetParam(), 1);
  }

  Device device_;
};

inline std::string device_and_number(const testing::TestParamInfo<const char*>& info) {
  return std::string_view(info.param) == "cpu" ? "cpu" : "cuda" + std::to_string(info.index);
}

}  // namespace ridgeline
