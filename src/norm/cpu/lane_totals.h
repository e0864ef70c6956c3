// A vector of partial results, one in each lane.
#pragma once

#include "cpu/vector.h"
#include "norm/totals.h"

namespace ridgeline::norm::RIDGELINE_ISA {

using namespace cpu::RIDGELINE_ISA;

/// Unlike `Moments`, these have no branch for an empty lane, whose numbers must all be zero.
template <class A>
struct LaneMoments {
  using V = Vector<A>;
  V count, mean, m2;

  static LaneMoments from_sums(V count, V centre, Sums<V> sums) {
    const V shift = sums.first / V(count.raw == 0 ? 1 : count.raw);
    const V m2 = sums.second - sums.first * shift;
    return {count, centre + shift, m2.raw < 0 ? 0 : m2.raw};
  }

  friend LaneMoments merge(const LaneMoments& a, const LaneMoments& b) {
    const V count = a.count + b.count;
    const V delta = b.mean - a.mean;
    const V step = delta * (b.count / V(count.raw == 0 ? 1 : count.raw));
    return {count, a.mean + step, a.m2 + b.m2 + delta * step * a.count};
  }

  Moments<A> lane(int i) const { return {count.raw[i], mean.raw[i], m2.raw[i]}; }
};

template <class AnySums>
struct LaneSums {
  using V = decltype(AnySums::dz);
  AnySums sums;

  static LaneSums from_sums(V /*count*/, V /*centre*/, AnySums sums) { return {sums}; }
  friend LaneSums merge(const LaneSums& a, const LaneSums& b) { return {merge(a.sums, b.sums)}; }
  auto lane(int i) const {
    return sums.map([i](V sum) { return sum.raw[i]; });
  }
};

}  // namespace ridgeline::norm::RIDGELINE_ISA
