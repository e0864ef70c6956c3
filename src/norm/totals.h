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

/// Forward's sums, for the first and the second moment.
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

/// For the running statistics, over the samples that have any values. Variances are unbiased.
template <class A>
struct SampleSums {
  A samples, mean, variance;
};

template <class A>
RIDGELINE_INLINE SampleSums<A> merge(SampleSums<A> a, SampleSums<A> b) {
  return {a.samples + b.samples, a.mean + b.mean, a.variance + b.variance};
}

/// Backward's sums. dz is the gradient at the activation's input z, and d is x minus its mean.
template <class A>
struct GradientSums {
  A dz, dz_d;

  template <class Map>
  RIDGELINE_INLINE auto map(const Map& f) const -> GradientSums<decltype(f(dz))> {
    return {f(dz), f(dz_d)};
  }
};

template <class A>
RIDGELINE_INLINE GradientSums<A> merge(GradientSums<A> a, GradientSums<A> b) {
  return {a.dz + b.dz, a.dz_d + b.dz_d};
}

/// The same, and what the gradients of an input bias and of PReLU's slope need.
template <class A>
struct ExtraGradientSums {
  A dz, dz_d, d;
  A slope;  // the sum of the output's gradient times min(z, 0)

  template <class Map>
  RIDGELINE_INLINE auto map(const Map& f) const -> ExtraGradientSums<decltype(f(dz))> {
    return {f(dz), f(dz_d), f(d), f(slope)};
  }
};

template <class A>
RIDGELINE_INLINE ExtraGradientSums<A> merge(ExtraGradientSums<A> a, ExtraGradientSums<A> b) {
  return {a.dz + b.dz, a.dz_d + b.dz_d, a.d + b.d, a.slope + b.slope};
}

}  // namespace ridgeline::norm
