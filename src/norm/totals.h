// Partial results of the two reductions. Value-initialised, each is the identity of its `merge`.
#pragma once

#include "core/portable.h"

namespace ridgeline::norm {

template <class A>
struct Moments {
  A count, mean;
  A m2;  // the sum of squared distances from the mean

  /// From sums of (x - centre) and its square. A centre taken from the same few values keeps the
  /// subtraction harmless, however far from zero they lie.
  static RIDGELINE_INLINE Moments from_sums(A count, A centre, A sum, A squares) {
    if (count == 0) return {};
    const A shift = quick_divide(sum, count);
    const A m2 = squares - sum * shift;
    return {count, centre + shift, m2 < 0 ? 0 : m2};
  }
};

template <class A>
RIDGELINE_INLINE Moments<A> merge(Moments<A> a, Moments<A> b) {
  const A count = a.count + b.count;
  const A delta = b.mean - a.mean;
  const A step = delta * quick_divide(b.count, count);
  const Moments<A> both{count, a.mean + step, a.m2 + b.m2 + delta * step * a.count};
  return a.count == 0 ? b : b.count == 0 ? a : both;
}

/// Moves the centre of such sums to their mean so far, lest an outlier that came first cost digits.
template <class A>
RIDGELINE_INLINE void recentre(A count, A& centre, A& sum, A& squares) {
  const A mean = centre + sum * quick_divide<A>(1, count);
  const A step = mean - centre;
  const A rest = sum - count * step;
  squares -= step * (sum + rest);
  sum = rest;
  centre = mean;
}

template <class A>
struct Sums {
  A first, second;

  template <class Map>
  RIDGELINE_INLINE auto map(const Map& f) const -> Sums<decltype(f(first))> {
    return {f(first), f(second)};
  }
};

template <class A>
RIDGELINE_INLINE Sums<A> merge(Sums<A> a, Sums<A> b) {
  return {a.first + b.first, a.second + b.second};
}

template <class A>
struct FourSums {
  A first, second, third, fourth;

  template <class Map>
  RIDGELINE_INLINE auto map(const Map& f) const -> FourSums<decltype(f(first))> {
    return {f(first), f(second), f(third), f(fourth)};
  }
};

template <class A>
RIDGELINE_INLINE FourSums<A> merge(FourSums<A> a, FourSums<A> b) {
  return {a.first + b.first, a.second + b.second, a.third + b.third, a.fourth + b.fourth};
}

}  // namespace ridgeline::norm
