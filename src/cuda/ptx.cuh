// Inline PTX for every card. That of the tensor cores and of Hopper's copy engine is in ptx/.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ridgeline::cuda {

/// The card that this is being compiled for: 90 for sm_90. Zero in the pass for the host.
#ifdef __CUDA_ARCH__
inline constexpr int kTarget = __CUDA_ARCH__ / 10;
#else
inline constexpr int kTarget = 0;
#endif

/// Single instructions that flush subnormals, where the library's versions add a rescaling.
__device__ __forceinline__ float approximate_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float approximate_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

/// Lets the next kernel of a chain take up free multiprocessors.
__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Returns once the kernel ahead in the chain has finished and its writes are visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ std::uint32_t shared_address(const void* shared) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared));
}

/// The block's dynamic shared memory, for kernels that have no other and need it well aligned.
__device__ __forceinline__ std::byte* aligned_shared_memory() {
  extern __shared__ __align__(1024) std::byte aligned_shared[];
  return aligned_shared;
}

/// The same, beside static shared memory, and aligned for a pack.
__device__ __forceinline__ uint4* dynamic_shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return dynamic_shared;
}

/// The block's one T in static shared memory.
template <class T>
__device__ __forceinline__ T& static_shared() {
  __shared__ T value;
  return value;
}

/// The aligned address and the thread's index, for tight loops, where the assembler would read both
/// anew from slow special registers. It cannot see through a shuffle. The whole warp must call
/// these.
__device__ __forceinline__ std::byte* held_shared_memory() {
  const std::uint32_t address = __shfl_sync(~0U, shared_address(aligned_shared_memory()), 0);
  return static_cast<std::byte*>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ unsigned held_thread() {
  return __shfl_sync(~0U, threadIdx.x, threadIdx.x);
}

/// In shared memory. Some threads arrive without waiting, and others wait for them all to have done
/// so. It then starts its next round. From sm_80 on.
class Signal {
 public:
  __device__ __forceinline__ void expect(int threads) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile(
        "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this))
        : "memory");
  }

  /// Only the parity of `round` counts, so no waiter may fall two rounds behind.
  __device__ __forceinline__ void wait(int round) const {
    for (int done = 0; done == 0;) {
      asm volatile(
#if __CUDA_ARCH__ >= 900
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
#else
          "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; "
          "}"
#endif
          : "=r"(done)
          : "r"(shared_address(this)), "r"(round & 1)
          : "memory");
    }
  }

 private:
  std::uint64_t state_;
};

/// Starts a 16-byte copy that bypasses registers and L1. Before sm_80 it is a plain copy.
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
#else
  *static_cast<uint4*>(shared) = __ldcg(static_cast<const uint4*>(global));
#endif
}

/// How soon L2 gives up the lines that a copy brings in. From sm_80 on.
struct CachePolicy {
  std::uint64_t bits;

  static __device__ __forceinline__ CachePolicy evict_first() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy.bits));
    return policy;
  }

  static __device__ __forceinline__ CachePolicy evict_normal() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy.bits));
    return policy;
  }
};

__device__ __forceinline__ void copy_async(void* shared, const void* global, CachePolicy policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
      "l"(global), "l"(policy.bits)
      : "memory");
}

/// A copy of the first `bytes` only. The rest become zero. From sm_80 on.
__device__ __forceinline__ void copy_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes)
               : "memory");
}

/// A copy of a value of 4 or 8 bytes, which goes through L1.
template <class T>
__device__ __forceinline__ void copy_value_async(T* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(shared)),
               "l"(global), "n"(sizeof(T))
               : "memory");
#else
  *shared = *static_cast<const T*>(global);
#endif
}

__device__ __forceinline__ void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/// Waits for this thread's copies, but for the last `open` groups (three at most).
__device__ __forceinline__ void wait_for_copy_groups(int open) {
#if __CUDA_ARCH__ >= 800
  if (open == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
  if (open == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (open == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  if (open >= 3) asm volatile("cp.async.wait_group 3;" ::: "memory");
#endif
}

/// A hint, dropped before Hopper. Address and length are multiples of 16.
__device__ __forceinline__ void prefetch_to_l2(const void* global, std::uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

/// Between two looks at what another block will write.
__device__ __forceinline__ void pause(unsigned nanoseconds) {
  if (nanoseconds > 0) __nanosleep(nanoseconds);
}

/// Accesses that other blocks of a running kernel see. Each word is atomic on its own.
__device__ __forceinline__ uint2 load_relaxed(const uint2* global) {
  uint2 v;
  asm volatile("ld.relaxed.gpu.global.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(global));
  return v;
}

__device__ __forceinline__ uint4 load_relaxed(const uint4* global) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(global));
  return v;
}

__device__ __forceinline__ void store_relaxed(uint2* global, uint2 v) {
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(global), "r"(v.x), "r"(v.y));
}

__device__ __forceinline__ void store_relaxed(uint4* global, uint4 v) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w));
}

}  // namespace ridgeline::cuda
