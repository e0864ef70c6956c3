// The exponential and the normal distribution on vectors. float64 takes the C library's, by lane.
#pragma once

#include <numbers>

#include "cpu/vector.h"

namespace ridgeline::cpu::RIDGELINE_ISA {

/// Horner's rule, from the highest power down.
template <class... Rest>
RIDGELINE_INLINE Vector<float> polynomial(Vector<float> x, Vector<float> sum, Rest... rest) {
  ((sum = multiply_add(sum, x, rest)), ...);
  return sum;
}

/// Within 2e-7 of its value. Zero below -87.7, and infinite above 88.4.
RIDGELINE_INLINE Vector<float> quick_exp(Vector<float> x) {
  // Adding this rounds to an integer, and leaves its biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kLn2High = 0x1.62e4p-1F;  // short, so that its multiples are exact
  constexpr float kLn2Low = std::numbers::ln2 - kLn2High;
  x = x.raw < -88 ? -88 : x.raw;
  x = x.raw > 89 ? 89 : x.raw;
  const Vector<float> rounded = multiply_add(x, std::numbers::log2e_v<float>, kRounder);
  const Vector<float> n = rounded - kRounder;
  const Vector<float> r = multiply_add(n, -kLn2Low, multiply_add(n, -kLn2High, x));
  // A minimax fit of the relative error, for |r| <= ln(2) / 2.
  return polynomial(r, 0.00829031325F, 0.0418979856F, 0.166676366F, 0.499991491F, 0.999999707F,
                    1.F) *
         Floats(Words(rounded.raw) << 23);
}

RIDGELINE_INLINE Vector<double> quick_exp(Vector<double> x) {
  return tabulate<Doubles>([&](int i) { return std::exp(x.raw[i]); });
}

/// The probability of a standard normal value below z, where `bell` is exp(-z^2 / 2).
RIDGELINE_INLINE Vector<float> normal_cdf(Vector<float> z, Vector<float> bell) {
  const Vector<float> t =
      1 / multiply_add(Vector<float>(Floats(Ints(z.raw) & INT32_MAX)), 0.35F, 1);
  // A minimax fit of the tail over the bell, with a relative error under 1.5e-7 (1 + z^2 / 2).
  const Vector<float> tail = bell * t *
                             polynomial(t, 0.045832572F, -0.189131442F, 0.218319447F,
                                        0.00331443575F, 0.145430792F, 0.136425842F, 0.139808423F);
  return z.raw < 0 ? tail.raw : 1 - tail.raw;
}

RIDGELINE_INLINE Vector<double> normal_cdf(Vector<double> z, Vector<double> /*bell*/) {
  return tabulate<Doubles>([&](int i) { return std::erfc(z.raw[i] / -std::numbers::sqrt2) / 2; });
}

}  // namespace ridgeline::cpu::RIDGELINE_ISA
