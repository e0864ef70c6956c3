// Four warps' sparse tensor-core step: 64 rows of 32 stored bytes, times up to 256 columns of 64
// bytes, both read from shared memory in the background. sm_90a only.
#pragma once

#include "core/number.h"
#include "cuda/ptx.cuh"

namespace ridgeline::cuda {

/// Keeps the compiler from moving ordinary uses of the sums across this point.
template <class S, int kSums>
__device__ __forceinline__ void pin(S (&sums)[kSums]) {
#pragma unroll
  for (S& sum : sums) {
    if constexpr (std::is_integral_v<S>) {
      asm volatile("" : "+r"(sum)::"memory");
    } else {
      asm volatile("" : "+f"(sum)::"memory");
    }
  }
}

__device__ __forceinline__ void begin_multiplies() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Waits for all of them. None may stay in flight: a step reads its codes' register while it runs,
/// and the assembler, which does not know that, would put the next codes there.
__device__ __forceinline__ void end_multiplies() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

/// Every thread of a warpgroup gives up registers, or takes those that others gave up.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// The instruction lists every register of its sums, and so must `asm`.
// clang-format off
#define RIDGELINE_NAMES_4 "%0, %1, %2, %3"
#define RIDGELINE_NAMES_8 RIDGELINE_NAMES_4 ", %4, %5, %6, %7"
#define RIDGELINE_NAMES_16 RIDGELINE_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define RIDGELINE_NAMES_32 RIDGELINE_NAMES_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27" \
  ", %28, %29, %30, %31"
#define RIDGELINE_NAMES_64 RIDGELINE_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43" \
  ", %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55" \
  ", %56, %57, %58, %59, %60, %61, %62, %63"
#define RIDGELINE_NAMES_80 RIDGELINE_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75" \
  ", %76, %77, %78, %79"
#define RIDGELINE_NAMES_104 RIDGELINE_NAMES_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91" \
  ", %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103"
#define RIDGELINE_NAMES_128 RIDGELINE_NAMES_104 \
  ", %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115" \
  ", %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define RIDGELINE_SUMS_4(as, i) as(sums[i]), as(sums[i + 1]), as(sums[i + 2]), as(sums[i + 3])
#define RIDGELINE_SUMS_8(as, i) RIDGELINE_SUMS_4(as, i), RIDGELINE_SUMS_4(as, i + 4)
#define RIDGELINE_SUMS_16(as, i) RIDGELINE_SUMS_8(as, i), RIDGELINE_SUMS_8(as, i + 8)
#define RIDGELINE_SUMS_32(as, i) RIDGELINE_SUMS_16(as, i), RIDGELINE_SUMS_16(as, i + 16)
#define RIDGELINE_SUMS_64(as, i) RIDGELINE_SUMS_32(as, i), RIDGELINE_SUMS_32(as, i + 32)
#define RIDGELINE_SUMS_80(as, i) RIDGELINE_SUMS_64(as, i), RIDGELINE_SUMS_16(as, i + 64)
#define RIDGELINE_SUMS_104(as, i) RIDGELINE_SUMS_80(as, i), RIDGELINE_SUMS_16(as, i + 80), \
  RIDGELINE_SUMS_8(as, i + 96)
#define RIDGELINE_SUMS_128(as, i) RIDGELINE_SUMS_64(as, i), RIDGELINE_SUMS_64(as, i + 64)

#define RIDGELINE_WGMMA_AS(form, as, tail, n, count, A, B, CODES, SELECTOR, ADDS)               \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADDS ", 0;"                                    \
               "wgmma.mma_async.sp.sync.aligned.m64n" #n form " {" RIDGELINE_NAMES_##count "}," \
               A "," B "," CODES "," SELECTOR ", p" tail "; }"                                  \
               : RIDGELINE_SUMS_##count(as, 0)                                                  \
               : "l"(a), "l"(b), "r"(codes), "n"(kSelector), "r"(int{adds}))

// `warpgroup_multiply` starts sums = a * b, or with `adds` sums += a * b. The selector is as in
// `warp_multiply`.
#define RIDGELINE_WGMMA(n, count, ...)                                                          \
  template <class T, int kSelector, class S>                                                    \
  __device__ __forceinline__ void warpgroup_multiply(                                           \
      S (&sums)[count], std::uint64_t a, std::uint64_t b, std::uint32_t codes, bool adds) {     \
    static_assert(kSelector >= 0 && kSelector < sizeof(T));                                     \
    if constexpr (std::is_same_v<T, Half>) {                                                    \
      RIDGELINE_WGMMA_AS("k32.f32.f16.f16", "+f", ", 1, 1, 0, 0", n, count, __VA_ARGS__);       \
    } else if constexpr (std::is_same_v<T, BFloat16>) {                                         \
      RIDGELINE_WGMMA_AS("k32.f32.bf16.bf16", "+f", ", 1, 1, 0, 0", n, count, __VA_ARGS__);     \
    } else if constexpr (std::is_same_v<T, Float8>) {                                           \
      RIDGELINE_WGMMA_AS("k64.f32.e4m3.e4m3", "+f", ", 1, 1", n, count, __VA_ARGS__);           \
    } else {                                                                                    \
      RIDGELINE_WGMMA_AS("k64.s32.s8.s8", "+r", "", n, count, __VA_ARGS__);                     \
    }                                                                                           \
  }

RIDGELINE_WGMMA(8, 4, "%4", "%5", "%6", "%7", "%8")
RIDGELINE_WGMMA(16, 8, "%8", "%9", "%10", "%11", "%12")
RIDGELINE_WGMMA(32, 16, "%16", "%17", "%18", "%19", "%20")
RIDGELINE_WGMMA(64, 32, "%32", "%33", "%34", "%35", "%36")
RIDGELINE_WGMMA(128, 64, "%64", "%65", "%66", "%67", "%68")
RIDGELINE_WGMMA(160, 80, "%80", "%81", "%82", "%83", "%84")
RIDGELINE_WGMMA(208, 104, "%104", "%105", "%106", "%107", "%108")
RIDGELINE_WGMMA(256, 128, "%128", "%129", "%130", "%131", "%132")
// clang-format on

}  // namespace ridgeline::cuda
