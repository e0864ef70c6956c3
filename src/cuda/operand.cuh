#pragma once

#include "cuda/ptx.cuh"

namespace ridgeline::cuda {

/// Describes a matrix in shared memory to wgmma: swizzled rows of `kRowBytes`, which start at a
/// multiple of eight rows' bytes.
template <int kRowBytes>
class Operand {
 public:
  static_assert(kRowBytes == 64 || kRowBytes == 128);

  __device__ __forceinline__ explicit Operand(const void* shared)
      : start_((shared_address(shared) & 0x3ffffU) >> 4) {}

  __device__ __forceinline__ std::uint64_t at(int bytes) const {
    constexpr std::uint64_t kSwizzle = kRowBytes == 128 ? 1 : 2;
    constexpr std::uint64_t kEightRows = 8 * kRowBytes >> 4;
    return kSwizzle << 62 | kEightRows << 32 | (start_ + (bytes >> 4) + (1U << 16));
  }

 private:
  std::uint32_t start_;
};

}  // namespace ridgeline::cuda
