// Small things that host and device code both use.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#ifdef __CUDACC__
#include "cuda/ptx.cuh"
#define RIDGELINE_INLINE __host__ __device__ __forceinline__
#define RIDGELINE_UNROLL _Pragma("unroll")
#else
#define RIDGELINE_INLINE inline __attribute__((always_inline))
#define RIDGELINE_UNROLL _Pragma("GCC unroll 8")
#endif

namespace ridgeline {

using std::int64_t;

/// The widest access that one GPU thread makes.
inline constexpr int kPackBytes = 16;

RIDGELINE_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
RIDGELINE_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/// a * b + c, rounded the same way wherever one device evaluates it.
template <class A>
RIDGELINE_INLINE A multiply_add(A a, A b, A c) {
#ifdef __CUDA_ARCH__
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

/// Within two units in the last place, for a fraction of the instructions on the GPU.
template <class A>
RIDGELINE_INLINE A quick_divide(A a, A b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(A) == 4) return a * cuda::approximate_reciprocal(b);
#endif
  return a / b;
}

template <class A>
RIDGELINE_INLINE A quick_exp(A a) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(A) == 4) return cuda::approximate_exp2(a * std::numbers::log2e_v<A>);
#endif
  return std::exp(a);
}

template <class A>
RIDGELINE_INLINE A quick_inverse_root(A a) {
#ifdef __CUDA_ARCH__
  return rsqrt(a);
#else
  return 1 / std::sqrt(a);
#endif
}

}  // namespace ridgeline
