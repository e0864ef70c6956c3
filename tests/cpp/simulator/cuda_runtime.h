// The few of CUDA's names that the kernels and the tests use.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>

#include "core/number.h"
#include "machine.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the names are CUDA's
#define __CUDA_ARCH_FEAT_SM90_ALL
#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define threadIdx ::ridgeline::simulator::self().thread
#define blockIdx ::ridgeline::simulator::self().block
#define blockDim ::ridgeline::simulator::self().block_size
#define gridDim ::ridgeline::simulator::self().grid_size

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

using std::max;
using std::min;

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }
inline void __trap() { ridgeline::simulator::require(false, "a trap"); }
inline void __syncthreads() { ridgeline::simulator::sync_block(); }
inline void __syncwarp() { ridgeline::simulator::exchange(); }

inline unsigned __shfl_sync(unsigned /*lanes*/, unsigned value, unsigned lane) {
  return ridgeline::simulator::exchange({value})[lane % 32][0];
}

inline unsigned __shfl_xor_sync(unsigned lanes, unsigned value, unsigned distance) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ distance);
}

inline void atomicMin(unsigned long long* least, unsigned long long value) {
  *least = std::min(*least, value);
}

inline void atomicOr(unsigned* word, unsigned bits) { *word |= bits; }

template <class Pack>
Pack* aligned(Pack* address) {
  ridgeline::simulator::require(std::bit_cast<std::uintptr_t>(address) % 16 == 0,
                                "a misaligned pack");
  return address;
}

inline uint4 __ldcg(const uint4* address) { return *aligned(address); }
inline uint4 __ldcs(const uint4* address) { return *aligned(address); }
inline void __stcs(uint4* address, uint4 words) { *aligned(address) = words; }

template <class T>
struct alignas(4) Pair {
  T low, high;

  static Pair of(float low, float high) {
    return {ridgeline::narrow<T>(low), ridgeline::narrow<T>(high)};
  }
};

using __half2 = Pair<ridgeline::Half>;
using __nv_bfloat162 = Pair<ridgeline::BFloat16>;

inline constexpr auto __floats2half2_rn = __half2::of;
inline constexpr auto __floats2bfloat162_rn = __nv_bfloat162::of;
inline float __low2float(__half2 pair) { return ridgeline::widen(pair.low); }
inline float __high2float(__half2 pair) { return ridgeline::widen(pair.high); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline int __double2loint(double value) { return std::bit_cast<uint2>(value).x; }
inline int __double2hiint(double value) { return std::bit_cast<uint2>(value).y; }
inline double __hiloint2double(unsigned high, unsigned low) {
  return std::bit_cast<double>(uint2{low, high});
}

inline constexpr int cudaSuccess = 0, cudaMemcpyDefault = 0;

inline int cudaGetDeviceCount(int* count) {
  *count = 2;
  return cudaSuccess;
}

template <class T>
int cudaMalloc(T** memory, std::size_t bytes) {
  *memory = static_cast<T*>(std::malloc(bytes));
  return cudaSuccess;
}

inline void cudaFree(void* memory) { std::free(memory); }

inline int cudaMemcpy(void* to, const void* from, std::size_t bytes, int /*direction*/) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
