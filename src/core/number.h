// The element types, and conversions between them and the types that arithmetic is done in.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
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

/// e4m3 without infinities.
struct Float8 {
  std::uint8_t bits;
};

inline constexpr float kFloat8Max = 448;

/// The type in which arithmetic on T is done.
template <class T>
using Wide =
    std::conditional_t<std::is_same_v<T, double> || std::is_same_v<T, std::int32_t>, double, float>;

constexpr bool is_floating(DType dtype) { return dtype <= DType::float64; }

RIDGELINE_INLINE float widen(float value) { return value; }
RIDGELINE_INLINE double widen(double value) { return value; }
RIDGELINE_INLINE float widen(std::int8_t value) { return value; }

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

RIDGELINE_INLINE float widen(Float8 value) {
  const std::uint32_t magnitude = value.bits & 0x7fU;
  const auto subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-9F);
  const std::uint32_t normal = magnitude == 0x7fU ? 0x7fc00000U : (magnitude << 20) + (120U << 23);
  return std::bit_cast<float>((magnitude < 8 ? subnormal : normal) | (value.bits & 0x80U) << 24);
}

/// Rounds to the nearest T, ties to even. Integers and Float8 saturate, and NaN is the integer
/// zero.
template <class T>
RIDGELINE_INLINE T narrow(Wide<T> value) {
  if constexpr (std::is_integral_v<T>) {
    using Limits = std::numeric_limits<T>;
#ifdef __CUDA_ARCH__
    // The conversion from double makes NaN the least integer.
    const int rounded = sizeof(T) == 1   ? __float2int_rn(value)
                        : value != value ? 0
                                         : __double2int_rn(value);
    return max(min(rounded, int{Limits::max()}), int{Limits::min()});
#else
    return std::isnan(value)
               ? 0
               : std::nearbyint(std::clamp<Wide<T> >(value, Limits::min(), Limits::max()));
#endif
  } else {
    return value;
  }
}

template <>
RIDGELINE_INLINE Float8 narrow<Float8>(float value) {
#if __CUDA_ARCH__ >= 890
  return {__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3)};
#else
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  // Floats next to 2^14 lie 2^-9 apart, as the subnormals do.
  const auto subnormal =
      std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) - (141U << 23);
  const std::uint32_t normal = (magnitude - (120U << 23) + 0x7ffffU + (magnitude >> 20 & 1U)) >> 20;
  const std::uint32_t number = magnitude < 121U << 23 ? subnormal : std::min(normal, 0x7eU);
  return {
      static_cast<std::uint8_t>((magnitude > 0x7f800000U ? 0x7fU : number) | (bits >> 24 & 0x80U))};
#endif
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
