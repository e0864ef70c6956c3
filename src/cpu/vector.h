// A register of numbers that acts like one number, and its way from and to memory.
#pragma once

#include <utility>

#include "cpu/x86.h"

namespace ridgeline::cpu::RIDGELINE_ISA {

template <class A>
struct Vector {
  using Raw = Lanes<A, kLanes<A>>;
  Raw raw;

  Vector() = default;
  RIDGELINE_INLINE Vector(Raw raw) : raw(raw) {}
  RIDGELINE_INLINE Vector(A all) : raw(all - Raw{}) {}  // a sum would lose the sign of zero

  friend RIDGELINE_INLINE Vector operator+(Vector a, Vector b) { return a.raw + b.raw; }
  friend RIDGELINE_INLINE Vector operator-(Vector a, Vector b) { return a.raw - b.raw; }
  friend RIDGELINE_INLINE Vector operator*(Vector a, Vector b) { return a.raw * b.raw; }
  friend RIDGELINE_INLINE Vector operator/(Vector a, Vector b) { return a.raw / b.raw; }
  friend RIDGELINE_INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
    return fused(a.raw, b.raw, c.raw);
  }
  RIDGELINE_INLINE Vector operator-() const { return -raw; }
  RIDGELINE_INLINE void operator+=(Vector other) { raw += other.raw; }
  RIDGELINE_INLINE void operator-=(Vector other) { raw -= other.raw; }

  /// With zeros from lane `count` on.
  RIDGELINE_INLINE Vector first(int count) const {
    if (count >= kLanes<A>) return *this;
    return tabulate<Raw>([](int i) { return i; }) < static_cast<A>(count) ? raw : 0;
  }

  /// One in the lanes whose bit is set, and zero in the others.
  static RIDGELINE_INLINE Vector from_bits(unsigned bits) {
    using Integers = decltype(Raw{} < 0);
    const auto own = tabulate<Integers>([](int i) { return 1 << i; });
    return (own & static_cast<int>(bits)) != 0 ? Vector(1).raw : 0;
  }
};

/// These lanes of the two vectors, laid end to end.
template <int... kLane, class Raw>
RIDGELINE_INLINE auto pick_lanes(Raw first, Raw second) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(first, second, kLane...);
#else  // GCC 11
  constexpr int kCount = sizeof(first) / sizeof(first[0]);
  using Lane = std::remove_cvref_t<decltype(first[0])>;
  return Lanes<Lane, sizeof...(kLane)>{(kLane < kCount ? first : second)[kLane % kCount]...};
#endif
}

/// The lower or the upper lanes.
template <int kWhich, class Raw>
RIDGELINE_INLINE auto half_of(Raw raw) {
  constexpr int kCount = sizeof(raw) / sizeof(raw[0]) / 2;
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return pick_lanes<(kWhich * kCount + kLane)...>(raw, raw);
  }(std::make_integer_sequence<int, kCount>{});
}

/// The sum of all lanes, as a balanced tree.
template <class Raw>
RIDGELINE_INLINE auto add_lanes(Raw raw) {
  if constexpr (sizeof(raw) == 2 * sizeof(raw[0])) {
    return raw[0] + raw[1];
  } else {
    return add_lanes(half_of<0>(raw) + half_of<1>(raw));
  }
}

/// The bits of a T, as a type that the compiler's vectors can hold.
template <class T>
using Bits = std::conditional_t<std::is_arithmetic_v<T>, T,
                                std::conditional_t<sizeof(T) == 2, std::uint16_t, std::int8_t>>;

/// As many T as make a vector once they are widened.
template <class T>
using Packed = Lanes<Bits<T>, kLanes<Wide<T>>>;

template <class T>
RIDGELINE_INLINE Vector<Wide<T>> widen_lanes(Packed<T> packed) {
  if constexpr (std::is_same_v<T, Half>) {
    return from_halves(packed);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return Floats(extend(packed) << 16);
  } else if constexpr (std::is_same_v<T, Float8>) {
    const Ints bits = extend(packed);
    const Ints magnitude = bits & 0x7f;
    const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-9F;
    const Ints normal = magnitude == 0x7f ? 0x7fc00000 : (magnitude << 20) + (120 << 23);
    return Floats((magnitude < 8 ? Ints(subnormal) : normal) | (bits & INT32_MIN));
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    return __builtin_convertvector(extend(packed), Floats);
  } else {
    return packed;
  }
}

/// Gives the bits that `narrow` does, but for those of a NaN.
template <class T>
RIDGELINE_INLINE Packed<T> narrow_lanes(Vector<Wide<T>> values) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_halves(values.raw);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = Words(values.raw);
    const Words rounded = (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
    return shorten(values.raw != values.raw ? 0x7fc0U : rounded);
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    // Floats next to this one lie 1 apart, so the adder does the rounding.
    constexpr float kRounder = 0x1.8p23F;
    const Floats low = values.raw > -128 ? values.raw : -128;
    const Floats clamped = values.raw != values.raw ? 0 : low < 127 ? low : 127;
    return __builtin_convertvector(Ints(clamped + kRounder), Bytes);
  } else if constexpr (std::is_same_v<T, Float8>) {
    std::uint8_t bits[kLanes<float>];
#pragma omp simd
    for (int i = 0; i < kLanes<float>; ++i) bits[i] = narrow<Float8>(values.raw[i]).bits;
    return std::bit_cast<Bytes>(bits);
  } else {
    return values.raw;
  }
}

/// Widens `count` values from any address. The other lanes are zero.
template <class T>
RIDGELINE_INLINE Vector<Wide<T>> load(const T* from, int count = kLanes<Wide<T>>) {
  Packed<T> packed;
  if (count == kLanes<Wide<T>>) {
    std::memcpy(&packed, from, sizeof(packed));
  } else {
    read_first(from, count * sizeof(T), packed);
  }
  return widen_lanes<T>(packed);
}

template <class T>
RIDGELINE_INLINE void store(T* to, Vector<Wide<T>> values, int count = kLanes<Wide<T>>) {
  const Packed<T> packed = narrow_lanes<T>(values);
  if (count == kLanes<Wide<T>>) {
    std::memcpy(static_cast<void*>(to), &packed, sizeof(packed));
  } else {
    write_first(to, count * sizeof(T), packed);
  }
}

/// Asks for the cache line of `base[at]`, which need not exist.
template <class T>
RIDGELINE_INLINE void prefetch_at(const T* base, int64_t at) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(base) + at * sizeof(T);
  __builtin_prefetch(std::bit_cast<const void*>(address));
}

/// Calls `step(i, count)` for each vector of `size` values. Only the last may not be full.
template <class A, class Step>
RIDGELINE_INLINE void for_each_vector(int64_t size, const Step& step) {
  int64_t i = 0;
  for (; i + kLanes<A> <= size; i += kLanes<A>) step(i, kLanes<A>);
  if (i < size) step(i, static_cast<int>(size - i) % kLanes<A>);
}

}  // namespace ridgeline::cpu::RIDGELINE_ISA
