// The few of CUDA's names that the kernels and the tests use.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>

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

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

using std::max;
using std::min;

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline void __syncthreads() { ridgeline::simulator::sync_block(); }
inline void __syncwarp() { ridgeline::simulator::exchange(); }

inline unsigned __shfl_sync(unsigned /*lanes*/, unsigned value, unsigned lane) {
  return ridgeline::simulator::exchange({value})[lane][0];
}

inline unsigned __shfl_xor_sync(unsigned lanes, unsigned value, unsigned distance) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ distance);
}

inline void atomicMin(unsigned long long* least, unsigned long long value) {
  *least = std::min(*least, value);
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
