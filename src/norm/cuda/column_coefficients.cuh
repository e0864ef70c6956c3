// The coefficients of a tile's columns, in shared memory. A block that applies one batch spends
// half its instructions before it has them, so they are laid out for few, wide reads.
#pragma once

#include "norm/passes.h"
#include "norm/split.h"

namespace ridgeline::norm {

template <class Pass, int V>
class ColumnCoefficients {
  using A = typename Pass::Real;
  static constexpr int kFields = Pass::kBackward ? 6 : 4;
  static constexpr int kTogether = std::min<int>(V, kPackBytes / sizeof(A));

 public:
  static __device__ __forceinline__ void set(int pack, int lane, Coefficients<A> value) {
    for_each_field(value, pack, lane, [](A own, A& shared) { shared = own; });
  }

  static __device__ __forceinline__ Coefficients<A> get(int pack, int lane) {
    Coefficients<A> value{};
    for_each_field(value, pack, lane, [](A& own, A shared) { own = shared; });
    return value;
  }

 private:
  template <class Visit>
  static __device__ __forceinline__ void for_each_field(Coefficients<A>& c, int pack, int lane,
                                                        const Visit& visit) {
    A* const fields[] = {&c.centre, &c.scale, &c.shift, &c.slope, &c.gain, &c.offset};
    for (int i = 0; i < kFields; ++i) visit(*fields[i], at(i, pack, lane));
  }

  // With the padding, neither a warp's writes nor its reads have bank conflicts.
  static __device__ __forceinline__ A& at(int field, int pack, int lane) {
    alignas(kPackBytes) __shared__ A values[kFields][V / kTogether][kMaxTilePacks + 4][kTogether];
    return values[field][lane / kTogether][pack][lane % kTogether];
  }
};

}  // namespace ridgeline::norm
