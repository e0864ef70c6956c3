// Every intrinsic that the kernels use, as overloads of the functions in lanes.h.
#pragma once

#include "cpu/lanes.h"

#ifdef __x86_64__
// GCC 12 takes the intrinsics' own "undefined" operands for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

// By the instruction set's name, because a user's own flags may enable more than it has.
#define RIDGELINE_BYTES_baseline 16
#define RIDGELINE_BYTES_avx2 32
#define RIDGELINE_BYTES_avx512 64
#define RIDGELINE_PASTE(a, b) a##b
#define RIDGELINE_BYTES(isa) RIDGELINE_PASTE(RIDGELINE_BYTES_, isa)

namespace ridgeline::cpu::RIDGELINE_ISA {

#if RIDGELINE_BYTES(RIDGELINE_ISA) == 64

template <class Raw>
  requires(sizeof(Raw) >= 32)
RIDGELINE_INLINE void read_first(const void* from, int bytes, Raw& raw) {
  const std::uint64_t mask = _bzhi_u64(~0ULL, bytes);
  if constexpr (sizeof(Raw) == 64) {
    raw = Raw(_mm512_maskz_loadu_epi8(mask, from));
  } else {
    raw = Raw(_mm256_maskz_loadu_epi8(mask, from));
  }
}

template <class Raw>
  requires(sizeof(Raw) >= 32)
RIDGELINE_INLINE void write_first(void* to, int bytes, Raw raw) {
  const std::uint64_t mask = _bzhi_u64(~0ULL, bytes);
  if constexpr (sizeof(Raw) == 64) {
    _mm512_mask_storeu_epi8(to, mask, __m512i(raw));
  } else {
    _mm256_mask_storeu_epi8(to, mask, __m256i(raw));
  }
}

RIDGELINE_INLINE Ints extend(Shorts values) { return Ints(_mm512_cvtepu16_epi32(__m256i(values))); }
RIDGELINE_INLINE Ints extend(Bytes values) { return Ints(_mm512_cvtepi8_epi32(__m128i(values))); }
RIDGELINE_INLINE Shorts shorten(Words values) {
  return Shorts(_mm512_cvtepi32_epi16(__m512i(values)));
}
RIDGELINE_INLINE Floats from_halves(Shorts bits) { return _mm512_cvtph_ps(__m256i(bits)); }
RIDGELINE_INLINE Shorts to_halves(Floats values) {
  return Shorts(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}
RIDGELINE_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
RIDGELINE_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
RIDGELINE_INLINE Floats permute(Floats values, Ints index) {
  return _mm512_permutexvar_ps(__m512i(index), values);
}
RIDGELINE_INLINE unsigned open_bits(Floats z) {
  return _mm512_cmp_ps_mask(z, Floats{}, _CMP_NLE_UQ);
}

#elif RIDGELINE_BYTES(RIDGELINE_ISA) == 32

RIDGELINE_INLINE Ints extend(Shorts values) { return Ints(_mm256_cvtepu16_epi32(__m128i(values))); }
RIDGELINE_INLINE Ints extend(Bytes values) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(std::bit_cast<int64_t>(values))));
}
RIDGELINE_INLINE Shorts shorten(Words values) {
  const auto all = __m256i(values);
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1)));
}
RIDGELINE_INLINE Floats from_halves(Shorts bits) { return _mm256_cvtph_ps(__m128i(bits)); }
RIDGELINE_INLINE Shorts to_halves(Floats values) {
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
RIDGELINE_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
RIDGELINE_INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
RIDGELINE_INLINE Floats permute(Floats values, Ints index) {
  return _mm256_permutevar8x32_ps(values, __m256i(index));
}
RIDGELINE_INLINE unsigned open_bits(Floats z) {
  return _mm256_movemask_ps(_mm256_cmp_ps(z, Floats{}, _CMP_NLE_UQ));
}

#endif

}  // namespace ridgeline::cpu::RIDGELINE_ISA
