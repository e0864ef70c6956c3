// The fused activations. To add one: a name in `Activation`, a struct here, a case below.
// One that branches also needs a form for vectors, in cpu/activation.h.
#pragma once

#include <numbers>

#include "core/portable.h"
#include "ridgeline/activation.h"

namespace ridgeline {

/// A gate's derivative depends only on a sign, so a bit per element is all that backward needs.
RIDGELINE_INLINE constexpr bool is_gate(Activation activation) {
  return activation == Activation::relu || activation == Activation::leaky_relu;
}

/// True for NaN, which passes through a gate.
template <class A>
RIDGELINE_INLINE bool is_open(A z) {
  return !(z <= 0);
}

template <class A>
struct Identity {
  RIDGELINE_INLINE A value(A z) const { return z; }
  RIDGELINE_INLINE A chain(A /*z*/, A grad) const { return grad; }
};

template <class A>
struct Relu {
  RIDGELINE_INLINE A value(A z) const { return is_open(z) ? z : 0; }
  RIDGELINE_INLINE A chain(A z, A grad) const { return is_open(z) ? grad : 0; }
};

template <class A>
struct LeakyRelu {
  A slope;
  RIDGELINE_INLINE A value(A z) const { return is_open(z) ? z : z * slope; }
  RIDGELINE_INLINE A chain(A z, A grad) const { return is_open(z) ? grad : grad * slope; }
};

template <class A>
struct Silu {
  static RIDGELINE_INLINE A sigmoid(A z) { return quick_divide<A>(1, 1 + quick_exp(-z)); }
  RIDGELINE_INLINE A value(A z) const { return z * sigmoid(z); }
  RIDGELINE_INLINE A chain(A z, A grad) const {
    const A s = sigmoid(z);
    return grad * (s + s * (z - z * s));
  }
};

template <class A>
struct Gelu {
  static constexpr A kHalf = 0.5;
  static constexpr A kRootHalf = std::numbers::sqrt2_v<A> / 2;
  static constexpr A kPeakDensity = std::numbers::inv_sqrtpi_v<A> * kRootHalf;

  static RIDGELINE_INLINE A cdf(A z) { return kHalf + kHalf * std::erf(z * kRootHalf); }
  RIDGELINE_INLINE A value(A z) const { return z * cdf(z); }
  RIDGELINE_INLINE A chain(A z, A grad) const {
    return grad * (cdf(z) + z * kPeakDensity * quick_exp(-kHalf * z * z));
  }
};

template <class A>
struct Relu6 {
  RIDGELINE_INLINE A value(A z) const { return z <= 0 ? 0 : z >= 6 ? 6 : z; }
  RIDGELINE_INLINE A chain(A z, A grad) const { return z <= 0 || z >= 6 ? 0 : grad; }
};

template <class A>
struct Hardswish {
  static constexpr A kSixth = A{1} / 6;

  RIDGELINE_INLINE A value(A z) const { return z * Relu6<A>{}.value(z + 3) * kSixth; }
  RIDGELINE_INLINE A chain(A z, A grad) const {
    return z <= -3 ? 0 : z >= 3 ? grad : grad * (2 * z + 3) * kSixth;
  }
};

/// Calls `visit` with the activation's struct. Callers put their loop inside, so that one branch
/// serves many elements and one kernel serves all activations.
template <class A, class Visit>
RIDGELINE_INLINE void with_activation(Activation activation, A slope, const Visit& visit) {
  if (activation == Activation::relu) {
    visit(Relu<A>{});
  } else if (activation == Activation::leaky_relu) {
    visit(LeakyRelu<A>{slope});
  } else if (activation == Activation::silu) {
    visit(Silu<A>{});
  } else if (activation == Activation::gelu) {
    visit(Gelu<A>{});
  } else {
    visit(Identity<A>{});
  }
}

/// The same, with those that only the norms have. For PReLU, `slope` is the channel's own.
template <class A, class Visit>
RIDGELINE_INLINE void with_norm_activation(Activation activation, A slope, const Visit& visit) {
  if (activation == Activation::relu6) {
    visit(Relu6<A>{});
  } else if (activation == Activation::hardswish) {
    visit(Hardswish<A>{});
  } else {
    with_activation(activation == Activation::prelu ? Activation::leaky_relu : activation, slope,
                    visit);
  }
}

}  // namespace ridgeline
