// The compiler's vector types, and in portable form the few steps that have no operator.
// x86.h overloads those that a compiler would not find the instruction for.
//
// Whatever includes this is compiled once per instruction set, and lives in a namespace of its
// name.
#pragma once

#include <cstring>

#include "core/number.h"
#include "cpu/isa.h"

namespace ridgeline::cpu::RIDGELINE_ISA {

inline constexpr Isa kIsa = Isa::RIDGELINE_ISA;

/// How many A fill a register.
template <class A>
inline constexpr int kLanes = vector_bytes(kIsa) / sizeof(A);

template <class Element, int kCount>
struct LanesOf {
  typedef Element Type __attribute__((vector_size(kCount * sizeof(Element))));
};

template <class Element, int kCount = kLanes<float>>
using Lanes = typename LanesOf<Element, kCount>::Type;

using Floats = Lanes<float>;
using Doubles = Lanes<double, kLanes<double>>;
using Ints = Lanes<std::int32_t>;
using Words = Lanes<std::uint32_t>;
using Shorts = Lanes<std::uint16_t>;
using Bytes = Lanes<std::int8_t>;

/// `value(i)` in each lane i.
template <class Raw, class Value>
RIDGELINE_INLINE Raw tabulate(const Value& value) {
  Raw raw{};
#pragma GCC unroll 16
  for (int i = 0; i < static_cast<int>(sizeof(raw) / sizeof(raw[0])); ++i) raw[i] = value(i);
  return raw;
}

/// The other bytes become zero, and their memory is not touched.
template <class Raw>
RIDGELINE_INLINE void read_first(const void* from, int bytes, Raw& raw) {
  raw = Raw{};
  std::memcpy(&raw, from, bytes);
}

template <class Raw>
RIDGELINE_INLINE void write_first(void* to, int bytes, Raw raw) {
  std::memcpy(to, &raw, bytes);
}

template <class Short>
RIDGELINE_INLINE Ints extend(Short values) {
  return __builtin_convertvector(values, Ints);
}

/// Each value must fit.
template <class Raw>
RIDGELINE_INLINE Shorts shorten(Raw values) {
  return __builtin_convertvector(values, Shorts);
}

template <class Raw>
RIDGELINE_INLINE Floats from_halves(Raw bits) {
  const Ints all = extend(bits);
  const Ints magnitude = all & 0x7fff;
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24F;
  const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & (112 << 23));
  return Floats(Ints(magnitude < 0x400 ? Ints(subnormal) : normal) | (all & 0x8000) << 16);
}

template <class Raw>
RIDGELINE_INLINE Shorts to_halves(Raw values) {
  std::uint16_t bits[kLanes<float>];
#pragma omp simd
  for (int i = 0; i < kLanes<float>; ++i) bits[i] = narrow<Half>(values[i]).bits;
  return std::bit_cast<Shorts>(bits);
}

/// Rounds once where the instruction set has that, and so alike throughout one of them.
template <class Raw>
RIDGELINE_INLINE Raw fused(Raw a, Raw b, Raw c) {
  return a * b + c;
}

template <class Raw>
RIDGELINE_INLINE Raw permute(Raw values, Ints index) {
#if __has_builtin(__builtin_shuffle)
  return __builtin_shuffle(values, index);
#else
  return tabulate<Raw>([&](int i) { return values[index[i]]; });
#endif
}

/// A bit for each lane that `is_open`.
template <class Raw>
RIDGELINE_INLINE unsigned open_bits(Raw z) {
  unsigned bits = 0;
  for (unsigned i = 0; i < sizeof(z) / sizeof(z[0]); ++i) bits |= unsigned{!(z[i] <= 0)} << i;
  return bits;
}

}  // namespace ridgeline::cpu::RIDGELINE_ISA
