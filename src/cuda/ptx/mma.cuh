// One warp's sparse tensor-core step: 16 rows of 32 stored bytes, times 8 columns of 64 bytes.
#pragma once

#include "core/number.h"
#include "cuda/ptx.cuh"

namespace ridgeline::cuda {

/// Loads four matrices of 8 rows by 16 bytes, one into each word. Lane 8i + r names row r of
/// matrix i, and lane 4r + j gets that row's word j.
__device__ __forceinline__ uint4 load_matrices(const void* shared_row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(shared_row))
               : "memory");
  return words;
}

/// Two Float8 as two Half, exactly.
__device__ __forceinline__ std::uint32_t widen_float8_pair(std::uint16_t pair) {
#if __CUDA_ARCH__ >= 890
  std::uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
#else
  const auto half = [](std::uint8_t bits) -> std::uint32_t {
    return narrow<Half>(widen(Float8{bits})).bits;
  };
  return half(pair) | half(pair >> 8) << 16;
#endif
}

#define RIDGELINE_MMA(form, sum)                                                             \
  asm("mma.sp::ordered_metadata.sync.aligned." form                                          \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
      : sum(sums[0]), sum(sums[1]), sum(sums[2]), sum(sums[3])                               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(b.z), "r"(b.w),      \
        "r"(codes), "n"(kSelector))

/// `kSelector` says which half of each four lanes holds the codes. In 8 bits all do.
template <class T, int kSelector, class S>
__device__ __forceinline__ void warp_multiply(S* sums, uint4 a, uint4 b, std::uint32_t codes) {
  static_assert(kSelector >= 0 && kSelector < sizeof(T), "the assembler does not check this");
  if constexpr (std::is_same_v<T, Half>) {
    RIDGELINE_MMA("m16n8k32.row.col.f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    RIDGELINE_MMA("m16n8k32.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (std::is_same_v<T, Float8>) {  // from sm_89 on
    RIDGELINE_MMA("m16n8k64.row.col.f32.e4m3.e4m3.f32", "+f");
  } else {
    static_assert(std::is_same_v<T, std::int8_t>);
    RIDGELINE_MMA("m16n8k64.row.col.s32.s8.s8.s32", "+r");
  }
}

#undef RIDGELINE_MMA

}  // namespace ridgeline::cuda
