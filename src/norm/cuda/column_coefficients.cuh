// The coefficients of a tile's columns, in shared memory. A block that applies one batch spends
// half its instructions before it has them, so they are laid out for few, wide reads.
#pragma once

#include "norm/passes.h"
#include "norm/split.h"

namespace ridgeline::norm {

template <class Pass, int V>
class ColumnCoefficients {
  using A = typename Pass::Real;
  static constexpr int kFields = coefficient_fields(Pass::kBackward);
  static constexpr int kTogether = std::min<int>(V, kPackBytes / sizeof(A));
  // With the padding, neither a warp's writes nor its reads have bank conflicts.
  static constexpr int kPaddedPitch = kMaxTilePacks + 4;

  struct alignas(kTogether * sizeof(A)) Neighbours {
    A at[kTogether];
  };

 public:
  /// In static shared memory, for any tile of the `columns` kernels.
  __device__ __forceinline__ ColumnCoefficients() : pitch_(kPaddedPitch) {
    __shared__ Neighbours values[kFields * V / kTogether * kPaddedPitch];
    values_ = values;
  }

  __device__ __forceinline__ ColumnCoefficients(void* shared, int tile_packs)
      : values_(static_cast<Neighbours*>(shared)), pitch_(tile_packs) {}

  __device__ __forceinline__ void set(int column, Coefficients<A> value) const {
    for_each_field(value, column / V, column % V, [](A own, A& shared) { shared = own; });
  }

  __device__ __forceinline__ Coefficients<A> get(int column) const {
    return get(column / V, column % V);
  }

  __device__ __forceinline__ void get_pack(int pack, Coefficients<A> (&lanes)[V]) const {
    for (int i = 0; i < V; ++i) lanes[i] = get(pack, i);
  }

 private:
  __device__ __forceinline__ Coefficients<A> get(int pack, int lane) const {
    Coefficients<A> value{};
    for_each_field(value, pack, lane, [](A& own, A shared) { own = shared; });
    return value;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_field(Coefficients<A>& c, int pack, int lane,
                                                 const Visit& visit) const {
    A* const fields[] = {&c.centre, &c.scale, &c.shift, &c.slope, &c.gain, &c.offset};
    for (int i = 0; i < kFields; ++i) {
      const int row = (i * V + lane) / kTogether;
      visit(*fields[i], values_[row * pitch_ + pack].at[lane % kTogether]);
    }
  }

  Neighbours* values_;
  int pitch_;
};

}  // namespace ridgeline::norm
