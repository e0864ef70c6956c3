// The activations that do not serve vectors as they stand in core/activation.h.
#pragma once

#include "core/activation.h"
#include "cpu/functions.h"

namespace ridgeline {

template <class A>
struct Relu<cpu::RIDGELINE_ISA::Vector<A>> {
  using V = cpu::RIDGELINE_ISA::Vector<A>;
  RIDGELINE_INLINE V value(V z) const { return chain(z, z); }
  RIDGELINE_INLINE V chain(V z, V grad) const { return z.raw <= 0 ? 0 : grad.raw; }
};

template <class A>
struct LeakyRelu<cpu::RIDGELINE_ISA::Vector<A>> {
  using V = cpu::RIDGELINE_ISA::Vector<A>;
  V slope;
  RIDGELINE_INLINE V value(V z) const { return chain(z, z); }
  RIDGELINE_INLINE V chain(V z, V grad) const { return z.raw <= 0 ? (grad * slope).raw : grad.raw; }
};

template <class A>
struct Gelu<cpu::RIDGELINE_ISA::Vector<A>> {
  using V = cpu::RIDGELINE_ISA::Vector<A>;
  static RIDGELINE_INLINE V bell(V z) { return quick_exp(-Gelu<A>::kHalf * z * z); }
  RIDGELINE_INLINE V value(V z) const { return z * normal_cdf(z, bell(z)); }
  RIDGELINE_INLINE V chain(V z, V grad) const {
    const V height = bell(z);
    return grad * multiply_add(z * Gelu<A>::kPeakDensity, height, normal_cdf(z, height));
  }
};

template <class A>
struct Relu6<cpu::RIDGELINE_ISA::Vector<A>> {
  using V = cpu::RIDGELINE_ISA::Vector<A>;
  RIDGELINE_INLINE V value(V z) const { return z.raw <= 0 ? 0 : z.raw >= 6 ? 6 : z.raw; }
  RIDGELINE_INLINE V chain(V z, V grad) const { return z.raw <= 0 ? 0 : z.raw >= 6 ? 0 : grad.raw; }
};

template <class A>
struct Hardswish<cpu::RIDGELINE_ISA::Vector<A>> {
  using V = cpu::RIDGELINE_ISA::Vector<A>;
  static constexpr A kSixth = Hardswish<A>::kSixth;
  RIDGELINE_INLINE V value(V z) const { return z * Relu6<V>{}.value(z + V(3)) * kSixth; }
  RIDGELINE_INLINE V chain(V z, V grad) const {
    const V between = grad * (z + z + V(3)) * kSixth;
    return z.raw <= -3 ? 0 : z.raw >= 3 ? grad.raw : between.raw;
  }
};

}  // namespace ridgeline
