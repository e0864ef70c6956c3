// The element types, and conversions between them and the types that arithmetic is done in.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "core/portable.h"
#include "ridgeline/tensor.h"

namespace ridgeline {

struct Half {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

/// The type in which arithmetic on T is done.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr bool is_floating(DType dtype) { return dtype <= DType::float64; }

RIDGELINE_INLINE float widen(float value) { return value; }
RIDGELINE_INLINE double widen(double value) { return value; }

RIDGELINE_INLINE float widen(BFloat16 value) {
  return std::bit_cast<float>(std::uint32_t{value.bits} << 16);
}

// The host's conversions select instead of branching, so that loops over them vectorise.
RIDGELINE_INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const std::uint32_t magnitude = value.bits & 0x7fffU;
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  const std::uint32_t rebias = magnitude >= 0x7c00U ? 224U << 23 : 112U << 23;
  const std::uint32_t bits = magnitude < 0x400U ? subnormal : (magnitude << 13) + rebias;
  return std::bit_cast<float>(bits | (value.bits & 0x8000U) << 16);
#endif
}

/// Rounds to the nearest T, ties to even.
template <class T>
RIDGELINE_INLINE T narrow(Wide<T> value) {
  return value;
}

template <>
RIDGELINE_INLINE BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t rounded = (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
  return {static_cast<std::uint16_t>((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded)};
#endif
}

template <>
RIDGELINE_INLINE Half narrow<Half>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  // Floats next to 0.5 lie 2^-24 apart, as subnormal halves do, so the adder does the rounding.
  const auto subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - (126U << 23);
  const std::uint32_t normal = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
  const std::uint32_t huge = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  const std::uint32_t finite = magnitude < 113U << 23 ? subnormal : normal;
  return {static_cast<std::uint16_t>((magnitude >= 143U << 23 ? huge : finite) |
                                     (bits >> 16 & 0x8000U))};
#endif
}

/// Calls `visit` with a value of the floating type that `dtype` names.
template <class Visit>
decltype(auto) with_floating(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::float16:
      return visit(Half{});
    case DType::bfloat16:
      return visit(BFloat16{});
    case DType::float32:
      return visit(float{});
    default:
      return visit(double{});
  }
}

}  // namespace ridgeline
