// What forward and backward do with one pack. Kernels are templates over this.
//
// `L` is the number of coefficient sets: one if the whole pack is of one cell, else one per lane.
#pragma once

#include "cuda/pack.cuh"
#include "norm/cuda/fusion.cuh"
#include "norm/passes.h"
#include "norm/split.h"

namespace ridgeline::norm {

using cuda::kFullPack;
using cuda::Pack;
using cuda::Reuse;

/// One thread's running sums, in the order of the fields of the pass's `Total`. A masked forward
/// pass counts by lane, in `third`, and `seen` has a bit for each lane that has a centre.
template <class A, int L>
struct Tally {
  Coefficients<A> lane[L];
  A first[L] = {}, second[L] = {}, third[L] = {}, fourth[L] = {};
  int count = 0;
  unsigned seen = 0;

  template <class Total>
  __device__ __forceinline__ Total total(int i) const {
    if constexpr (std::is_same_v<Total, Moments<A>>) {
      const A values = static_cast<A>(count) + third[i];
      return Total::from_sums(values, lane[i].centre, first[i], second[i]);
    } else if constexpr (std::is_same_v<Total, GradientSums<A>>) {
      return {first[i], second[i]};
    } else {
      return {first[i], second[i], third[i], fourth[i]};
    }
  }
};

/// Blackwell's code takes more registers, so the tightest kernels have a block less there.
inline constexpr int kBlocksLost = cuda::kTarget >= 100 ? 1 : 0;

__device__ __forceinline__ bool is_set(unsigned bits, int i) { return (bits >> i & 1) != 0; }

/// By selection, since the padding may hold NaN.
template <class A, int V>
__device__ __forceinline__ void zero_padding(A (&values)[V], Validity::Bits valid) {
  for (int i = 0; i < V; ++i) values[i] = is_set(valid.get(), i) ? values[i] : 0;
}

template <class T, class AnyPass, class Fusion>
struct Elements;

template <class T, class A, class Fusion>
struct Elements<T, ForwardPass<A>, Fusion> {
  using Value = T;
  static constexpr bool kGeneral = Fusion::kGeneral, kMayMask = Fusion::kMayMask;
  using Pass = ForwardPass<A>;
  /// The same, as far as the reduction can tell.
  using Reducing = Elements<
      T, Pass,
      std::conditional_t<kMayMask, std::conditional_t<kGeneral, Fusion, MaskedGate>, NoFusion>>;
  /// How many blocks share a multiprocessor: as many as do not spill registers.
  static constexpr int kColumnBlocks = Fusion::kMayAdd || kMayMask
                                           ? 3 - kBlocksLost
                                           : blocks_per_multiprocessor(false, cuda::kTarget);
  static constexpr int kTileBlocks = Fusion::kMayAdd ? 2 : 3;
  static constexpr int kRowBlocks = kColumnBlocks;

  const Pass& pass;
  A slope = static_cast<A>(pass.negative_slope);

  /// The tensors that both stages read.
  static constexpr int kStreams = 1;
  __device__ __forceinline__ const void* stream(int) const { return pass.input; }

  template <int V>
  struct Operands {
    Pack<T, V> streams[kStreams];
    Pack<T, V> residual;
    Validity::Bits valid;
  };

  template <Reuse kReuse, int V>
  __device__ __forceinline__ void load_extras(Operands<V>& operands, int64_t at) const {
    if (kReuse == Reuse::never && Fusion::adds(pass)) {
      operands.residual = Pack<T, V>::template load<kReuse>(pass.residual, at);
    }
    if (Fusion::masks(pass)) operands.valid = pass.valid.template at<!kGeneral>(at);
  }

  /// Before the first `add`, with the same operands.
  template <int V, int L>
  __device__ __forceinline__ void start(const Operands<V>& operands, Tally<A, L>& tally) const {
    for (int i = 0; i < L; ++i)
      tally.lane[i].centre = Fusion::masks(pass) ? 0 : operands.streams[0][i];
  }

  template <int V, int L>
  __device__ __forceinline__ void add(const Operands<V>& operands, Tally<A, L>& tally) const {
    if (Fusion::masks(pass)) return add_valid(operands, tally);
    for (int i = 0; i < V; ++i) {
      const A d = operands.streams[0][i] - tally.lane[i % L].centre;
      tally.first[i % L] += d;
      tally.second[i % L] += d * d;
    }
    tally.count += V / L;
  }

  template <int L>
  __device__ __forceinline__ void end_batch(Tally<A, L>& tally) const {
    for (int i = 0; i < L; ++i) {
      auto count = static_cast<A>(tally.count);
      if (Fusion::masks(pass)) count = max(count + tally.third[i], A{1});
      recentre(count, tally.lane[i].centre, tally.first[i], tally.second[i]);
    }
  }

  template <int V, int L>
  __device__ __forceinline__ void apply(const Operands<V>& operands,
                                        const Coefficients<A> (&lane)[L], int64_t at) const {
    A z[V];
    for (int i = 0; i < V; ++i) {
      const Coefficients<A>& c = lane[i % L];
      z[i] = multiply_add(operands.streams[0][i] - c.centre, c.scale, c.shift);
    }
    if (Fusion::adds(pass)) {
      for (int i = 0; i < V; ++i) z[i] += operands.residual[i];
      if (pass.mask != nullptr) write_mask(z, at);
    }
    for_each_activation<Fusion, V>(pass, slope, lane,
                                   [&](int i, auto activation) { z[i] = activation.value(z[i]); });
    if (Fusion::masks(pass)) zero_padding(z, operands.valid);
    Pack<T, V>::store(pass.output, at, z);
  }

 private:
  // A lane's centre is one of its first valid values. That aside, no branch is needed.
  template <int V, int L>
  __device__ __forceinline__ void add_valid(const Operands<V>& operands, Tally<A, L>& tally) const {
    const unsigned valid = operands.valid.get() & ((1U << V) - 1);
    if (const unsigned fresh = valid & ~tally.seen; fresh != 0) {
      for (int i = 0; i < V; ++i) {
        if (is_set(fresh, i)) tally.lane[i % L].centre = operands.streams[0][i];
      }
      tally.seen |= L == 1 ? ~0U : fresh;
    }
    for (int i = 0; i < V; ++i) {
      const A d = is_set(valid, i) ? operands.streams[0][i] - tally.lane[i % L].centre : 0;
      tally.first[i % L] += d;
      tally.second[i % L] += d * d;
      if (L > 1 && is_set(valid, i)) tally.third[i % L] += 1;
    }
    if (L == 1) tally.count += __popc(valid);
  }

  template <int V>
  __device__ __forceinline__ void write_mask(const A (&z)[V], int64_t at) const {
    constexpr int kPack = kFullPack<T>;
    const auto index = static_cast<std::uint64_t>(at);
    unsigned bits = 0;
    for (int i = 0; i < V; ++i) bits |= is_open(z[i]) ? 1U << i : 0U;
    if constexpr (V == kPack) {
      pass.mask[index / kPack] = bits;
    } else {  // the byte is shared with other threads, and was cleared before the launch
      atomicOr(reinterpret_cast<unsigned*>(pass.mask) + index / kPack / 4,
               bits << (index / kPack % 4 * 8 + index % kPack));
    }
  }
};

template <class T, class A, bool kExtraSums, class Fusion>
struct Elements<T, BackwardPass<A, kExtraSums>, Fusion> {
  using Value = T;
  static constexpr bool kGeneral = Fusion::kGeneral, kMayMask = Fusion::kMayMask;
  using Pass = BackwardPass<A, kExtraSums>;
  using Reducing = Elements;
  static constexpr int kColumnBlocks = blocks_per_multiprocessor(true, cuda::kTarget);
  static constexpr int kTileBlocks = kColumnBlocks - kExtraSums * kBlocksLost;
  static constexpr int kRowBlocks = kGeneral || kMayMask ? 2 : 3 - Fusion::kMayAdd * kBlocksLost;

  const Pass& pass;
  A slope = static_cast<A>(pass.negative_slope);

  static constexpr int kStreams = 2;
  __device__ __forceinline__ const void* stream(int i) const {
    return i == 0 ? pass.input : pass.grad_output;
  }

  template <int V>
  struct Operands {
    Pack<T, V> streams[kStreams];
    unsigned gates;
    Validity::Bits valid;
    int64_t at;
  };

  template <Reuse, int V>
  __device__ __forceinline__ void load_extras(Operands<V>& operands, int64_t at) const {
    constexpr int kPack = kFullPack<T>;
    const auto index = static_cast<std::uint64_t>(at);
    operands.at = at;
    if (gated()) operands.gates = pass.mask[index / kPack] >> (V == kPack ? 0 : index % kPack);
    if (Fusion::masks(pass)) operands.valid = pass.valid.template at<!kGeneral>(at);
  }

  template <int V, int L>
  __device__ __forceinline__ void start(const Operands<V>&, Tally<A, L>&) const {}

  template <int V, int L>
  __device__ __forceinline__ void add(const Operands<V>& operands, Tally<A, L>& tally) const {
    A d[V], z[V], dz[V];
    undo_activation(operands, tally.lane, d, z, dz);
    A slopes[V];
    for (int i = 0; i < V; ++i) slopes[i] = operands.streams[1][i] * (z[i] > 0 ? 0 : z[i]);
    if (Fusion::masks(pass)) {
      zero_padding(d, operands.valid);
      zero_padding(slopes, operands.valid);
      zero_padding(dz, operands.valid);
    }
    for (int i = 0; i < V; ++i) {
      tally.first[i % L] += dz[i];
      tally.second[i % L] += dz[i] * d[i];
      if constexpr (kExtraSums) {
        tally.third[i % L] += d[i];
        if (Fusion::activation(pass) == Activation::prelu) tally.fourth[i % L] += slopes[i];
      }
    }
  }

  template <int L>
  __device__ __forceinline__ void end_batch(Tally<A, L>&) const {}

  template <int V, int L>
  __device__ __forceinline__ void apply(const Operands<V>& operands,
                                        const Coefficients<A> (&lane)[L], int64_t at) const {
    A d[V], z[V], dz[V];
    undo_activation(operands, lane, d, z, dz);
    if (Fusion::kMayAdd && pass.grad_residual != nullptr) {
      if (Fusion::masks(pass)) zero_padding(dz, operands.valid);
      Pack<T, V>::store(pass.grad_residual, at, dz);
    }
    for (int i = 0; i < V; ++i) dz[i] = multiply_add(dz[i], lane[i % L].scale, lane[i % L].offset);
    if (!pass.frozen) {  // a gain of zero would not do: x may be infinite
      for (int i = 0; i < V; ++i) dz[i] = multiply_add(d[i], lane[i % L].gain, dz[i]);
    }
    if (Fusion::masks(pass)) zero_padding(dz, operands.valid);
    if (!Fusion::kMayAdd || pass.grad_input != nullptr) Pack<T, V>::store(pass.grad_input, at, dz);
  }

 private:
  __device__ __forceinline__ bool gated() const {
    return Fusion::adds(pass) && is_gate(Fusion::activation(pass));
  }

  template <int V, int L>
  __device__ __forceinline__ void undo_activation(const Operands<V>& operands,
                                                  const Coefficients<A> (&lane)[L], A (&d)[V],
                                                  A (&z)[V], A (&dz)[V]) const {
    for (int i = 0; i < V; ++i) d[i] = operands.streams[0][i] - lane[i % L].centre;
    if (gated()) {
      for (int i = 0; i < V; ++i) z[i] = (operands.gates >> i & 1) != 0 ? 1 : 0;
    } else {
      for (int i = 0; i < V; ++i) z[i] = multiply_add(d[i], lane[i % L].scale, lane[i % L].shift);
      // Rare, and loading it late spares the registers of a third stream.
      if (Fusion::kMayAdd && pass.residual != nullptr) {
        const auto residual = Pack<T, V>::template load<Reuse::again>(pass.residual, operands.at);
        for (int i = 0; i < V; ++i) z[i] += residual[i];
      }
    }
    for_each_activation<Fusion, V>(pass, slope, lane, [&](int i, auto activation) {
      dz[i] = activation.chain(z[i], operands.streams[1][i]);
    });
  }
};

template <Reuse kReuse, int V, class E>
__device__ __forceinline__ auto load_operands(const E& elements, int64_t at) {
  typename E::template Operands<V> operands;
  for (int i = 0; i < E::kStreams; ++i) {
    operands.streams[i] = Pack<typename E::Value, V>::template load<kReuse>(elements.stream(i), at);
  }
  elements.template load_extras<kReuse>(operands, at);
  return operands;
}

/// An edge element lies outside the aligned packs.
template <class E, class A>
__device__ __forceinline__ auto total_of_edge(const E& elements, const Coefficients<A>& prior,
                                              int64_t at) {
  const auto operands = load_operands<Reuse::again, 1>(elements, at);
  Tally<A, 1> tally{{prior}};
  elements.start(operands, tally);
  elements.add(operands, tally);
  return tally.template total<typename E::Pass::Total>(0);
}

template <class E, class A>
__device__ __forceinline__ void apply_to_edge(const E& elements,
                                              const Coefficients<A>& coefficients, int64_t at) {
  elements.apply(load_operands<Reuse::never, 1>(elements, at), {coefficients}, at);
}

}  // namespace ridgeline::norm
