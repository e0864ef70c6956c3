#pragma once

#include <bit>
#include <concepts>
#include <cstdint>

#include "core/portable.h"

namespace ridgeline {

/// A size that kernels divide by. It acts as an int64_t, but dividing by it takes a multiplication
/// and a shift, where a GPU's own division takes dozens of instructions and a branch. Exact for
/// every dividend that is not negative.
class Divisor {
 public:
  Divisor(int64_t value = 1) : value_(value) {
    if (value <= 1) return;
    const auto divisor = static_cast<std::uint64_t>(value);
    shift_ = static_cast<int>(std::bit_width(divisor - 1));
    // The reciprocal has 65 bits. The top one is always set, and is added back in `operator/`.
    const __uint128_t excess = (std::uint64_t{1} << shift_) - divisor;
    magic_ = static_cast<std::uint64_t>((excess << 64) / divisor) + 1;
  }

  RIDGELINE_INLINE operator int64_t() const { return value_; }

  /// For a dividend and a divisor below 2^31, for which the reciprocal's upper half is enough.
  RIDGELINE_INLINE std::uint32_t divide_small(std::uint32_t dividend) const {
    const auto magic = static_cast<std::uint32_t>(magic_ >> 32) + 1;
    return (static_cast<std::uint32_t>(std::uint64_t{dividend} * magic >> 32) + dividend) >> shift_;
  }

  template <class Integer, std::same_as<Divisor> Self>
  friend RIDGELINE_INLINE int64_t operator/(const Integer& dividend, const Self& divisor) {
    const auto n = static_cast<std::uint64_t>(dividend);
#ifdef __CUDA_ARCH__
    const std::uint64_t high = __umul64hi(n, divisor.magic_);
#else
    const auto high = static_cast<std::uint64_t>(__uint128_t{n} * divisor.magic_ >> 64);
#endif
    return static_cast<int64_t>((high + n) >> divisor.shift_);
  }

  template <class Integer, std::same_as<Divisor> Self>
  friend RIDGELINE_INLINE int64_t operator%(const Integer& dividend, const Self& divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }

 private:
  int64_t value_;
  std::uint64_t magic_ = 0;
  int shift_ = 0;
};

}  // namespace ridgeline
