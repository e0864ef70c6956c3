// The inner loop of every kernel: load a batch of packs, then use them.
#pragma once

#include "norm/cuda/elements.cuh"

namespace ridgeline::norm {

/// One thread's offsets below `end`: batches `jump` apart, of packs `stride` apart.
template <class Offset>
struct BasicWalk {
  Offset begin, end, stride, jump;
};

using Walk = BasicWalk<int64_t>;

/// `prepare` runs once in every thread, while the first batch is on its way. It gets the first
/// pack, or zeros in a thread that has none.
template <int kPacks, class Offset, class Load, class Prepare, class Use, class EndBatch>
__device__ __forceinline__ void walk_packs(const BasicWalk<Offset>& walk, const Load& load,
                                           const Prepare& prepare, const Use& use,
                                           const EndBatch& end_batch) {
  decltype(load(0)) batch[kPacks] = {};
  const auto for_batch = [&](Offset first, const auto& step) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (first + i * walk.stride < walk.end) step(batch[i], first + i * walk.stride);
    }
  };
  const auto fetch = [&](auto& operands, Offset at) { operands = load(at); };
  for_batch(walk.begin, fetch);
  prepare(batch[0]);
#pragma unroll 1
  for (Offset first = walk.begin; first < walk.end; first += walk.jump) {
    for_batch(first, use);
    for_batch(first + walk.jump, fetch);
    end_batch();
  }
}

/// `prepare` sets the tally's coefficients.
template <int kPacks, class E, class Walk, class Load, class Tally, class Prepare>
__device__ __forceinline__ void reduce_packs(const E& elements, const Walk& walk, const Load& load,
                                             Tally& tally, const Prepare& prepare) {
  walk_packs<kPacks>(
      walk, load,
      [&](const auto& first) {
        prepare();
        elements.start(first, tally);
      },
      [&](const auto& operands, auto) { elements.add(operands, tally); },
      [&] { elements.end_batch(tally); });
}

template <int V, class E, class Tally, class Prepare>
__device__ __forceinline__ void reduce_packs(const E& elements, const Walk& walk, Tally& tally,
                                             const Prepare& prepare) {
  const auto load = [&](int64_t at) { return load_operands<Reuse::again, V>(elements, at); };
  reduce_packs<kBatch>(elements, walk, load, tally, prepare);
}

/// `prepare` sets `lanes`.
template <int V, class E, class Lanes, class Prepare>
__device__ __forceinline__ void apply_packs(const E& elements, const Walk& walk, const Lanes& lanes,
                                            const Prepare& prepare) {
  walk_packs<kBatch>(
      walk, [&](int64_t at) { return load_operands<Reuse::never, V>(elements, at); },
      [&](const auto&) { prepare(); },
      [&](const auto& operands, int64_t at) { elements.apply(operands, lanes, at); }, [] {});
}

}  // namespace ridgeline::norm
