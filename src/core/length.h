// Weight norm's scaling by v / (norm + eps), for both kinds of kernel that do it.
#pragma once

#include "core/portable.h"

namespace ridgeline {

template <class A>
RIDGELINE_INLINE A inverse_length(A norm, A eps) {
  return quick_divide<A>(1, norm + eps);
}

/// The factor of v in v's gradient, where `along` is the sum of g * grad * v. The norm's derivative
/// at zero is zero.
template <class A>
RIDGELINE_INLINE A length_gain(A along, A norm, A inverse) {
  return norm == 0 ? 0 : quick_divide(-(along * inverse) * inverse, norm);
}

}  // namespace ridgeline
