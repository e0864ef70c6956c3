// Quantising tokens to 8 bits, each by its own largest magnitude.
#pragma once

#include <bit>
#include <cfloat>

#include "sparse/product.h"

namespace ridgeline::sparse {

struct Quantization {
  Tokens from, to;
  float* scales;
};

/// The largest magnitude so far, as bits: they order NaN last, where a float maximum drops it.
struct Peak {
  std::uint32_t bits = 0;

  static RIDGELINE_INLINE Peak of(float value) {
    return {std::bit_cast<std::uint32_t>(value) & 0x7fffffffU};
  }
  friend RIDGELINE_INLINE Peak merge(Peak a, Peak b) { return a.bits > b.bits ? a : b; }

  /// Not finite if the token is not, which then shows in all its results.
  template <class Q>
  RIDGELINE_INLINE float scale() const {
    const float exact = std::bit_cast<float>(bits) / (std::is_integral_v<Q> ? 127 : kFloat8Max);
    return exact < FLT_MIN ? FLT_MIN : exact;
  }
};

/// Calls `visit` with a value of each side's type.
template <class Visit>
void with_types(const Quantization& job, const Visit& visit) {
  with_element(job.from.dtype, [&]<class T>(T from) {
    if constexpr (sizeof(T) > 1) {
      job.to.dtype == DType::int8 ? visit(from, std::int8_t{}) : visit(from, Float8{});
    }
  });
}

}  // namespace ridgeline::sparse
