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

}  // namespace ridgeline
