// A block's rows of a panel, on their way through the chip.
//
// The first steps stay in registers and in shared memory from reduce until apply. The others pass
// through a ring. Apply goes backwards, so it finds the last of those in the ring, and the ones
// before them in L2. Each thread reads only the packs that it copied, so nothing needs a barrier.
#pragma once

#include "norm/cuda/elements.cuh"

namespace ridgeline::norm {

template <class E>
class HeldRows {
  using T = typename E::Value;
  static constexpr int V = kFullPack<T>;
  using Operands = typename E::template Operands<V>;
  /// Of each tensor, in a step.
  static constexpr int kPacks = kStepPacks / E::kStreams;
  /// The steps that stay in registers. The general kernels have none to spare.
  static constexpr int kParked = E::kGeneral || E::Pass::kExtraSums ? 0 : kRingSlots;

 public:
  /// A thread's packs of some of the ring's slots.
  template <int kSlots>
  struct Registers {
    uint4 packs[std::max(kSlots * kStepPacks, 1)];
  };

  /// This thread has `count` packs, `stride` elements apart.
  __device__ __forceinline__ HeldRows(const E& elements, const HeldSplit& split, int64_t first,
                                      unsigned stride, unsigned count)
      : elements_(elements), split_(split), first_(first), stride_(stride), count_(count) {}

  static __device__ __forceinline__ uint4* slot(int index) {
    return cuda::dynamic_shared_memory() + index * kStepPacks * kHeldThreads;
  }

  __device__ __forceinline__ void start() const {
    for (int step = 0; step < kRingSlots; ++step) fetch(step, false);
  }

  // Both loops take two steps a turn, so that residuals and masks are loaded two steps ahead. Those
  // loads come before the next copies, behind which they would otherwise queue.
  __device__ __forceinline__ void reduce(Tally<float, V>& tally) {
    Operands operands[2][kPacks] = {};
    for (int i = 0; i < 2; ++i) load_extras<Reuse::again>(operands[i], i);
    cuda::wait_for_copy_groups(kRingSlots - 1);
    read(operands[0][0], 0, 0);
    elements_.start(operands[0][0], tally);
#pragma unroll 1
    for (int pair = 0; pair < split_.steps; pair += 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int step = pair + i;
        use(operands[i], step, [&](const Operands& pack, int64_t) { elements_.add(pack, tally); });
        if (i == 1 && step == kParked - 1) save(parked_);
        load_extras<Reuse::again>(operands[i], step + 2);
        fetch(step + kRingSlots, is_read_again(step + kRingSlots));
      }
      elements_.end_batch(tally);
    }
  }

  __device__ __forceinline__ void apply(const Coefficients<float> (&lanes)[V]) const {
    const int last = (split_.steps - 1) | 1;
    Operands operands[2][kPacks] = {};
    for (int i = 0; i < 2; ++i) load_extras<Reuse::never>(operands[i], last - i);
#pragma unroll 1
    for (int pair = last; pair > 0; pair -= 2) {
      if (pair == kParked - 1) restore(parked_);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int step = pair - i;
        use(operands[i], step,
            [&](const Operands& pack, int64_t at) { elements_.apply(pack, lanes, at); });
        load_extras<Reuse::never>(operands[i], step - 2);
        fetch(step - kRingSlots >= first_streamed() ? step - kRingSlots : -1, false);
      }
    }
  }

  /// Whether, after `reduce`, the ring holds anything that `apply` needs.
  __device__ __forceinline__ bool needs_ring() const {
    return split_.steps > first_streamed() || split_.steps < kParked - 1;
  }

  template <int kSlots>
  static __device__ __forceinline__ void save(Registers<kSlots>& to) {
    for (int i = 0; i < kSlots * kStepPacks; ++i) to.packs[i] = own(0, i);
  }

  template <int kSlots>
  static __device__ __forceinline__ void restore(const Registers<kSlots>& from) {
    for (int i = 0; i < kSlots * kStepPacks; ++i) own(0, i) = from.packs[i];
  }

 private:
  static __device__ __forceinline__ uint4& own(int index, int pack) {
    return (slot(index) + threadIdx.x)[pack * kHeldThreads];
  }

  __device__ __forceinline__ int first_streamed() const { return kParked + split_.held_slots; }

  // The ring is the first slots. Parked steps pass through it on their way to the registers.
  __device__ __forceinline__ int slot_of(int step) const {
    const bool held = step >= kParked && step < first_streamed();
    return held ? kRingSlots + step - kParked : step & (kRingSlots - 1);
  }

  __device__ __forceinline__ bool is_read_again(int step) const {
    return step >= first_streamed() && step < split_.steps - kRingSlots;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_pack(int step, const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const unsigned index = step * kPacks + i;  // a step before the first wraps around
      if (index < count_) visit(i, first_ + static_cast<int64_t>(std::uint64_t{index} * stride_));
    }
  }

  // Every step is a group of copies, even if it is empty, so that waiting is a matter of counting.
  __device__ __forceinline__ void fetch(int step, bool again) const {
    using cuda::CachePolicy;
    const auto policy = again ? CachePolicy::evict_normal() : CachePolicy::evict_first();
    for_each_pack(step, [&](int pack, int64_t at) {
      for (int i = 0; i < E::kStreams; ++i) {
        uint4* to = &own(slot_of(step), pack * E::kStreams + i);
        const T* from = static_cast<const T*>(elements_.stream(i)) + at;
        cuda::copy_async(to, from, policy);
      }
    });
    cuda::close_copy_group();
  }

  __device__ __forceinline__ void read(Operands& operands, int step, int pack) const {
    for (int i = 0; i < E::kStreams; ++i) {
      operands.streams[i] = {own(slot_of(step), pack * E::kStreams + i)};
    }
  }

  template <Reuse kReuse>
  __device__ __forceinline__ void load_extras(Operands (&operands)[kPacks], int step) const {
    for_each_pack(step, [&](int pack, int64_t at) {
      elements_.template load_extras<kReuse>(operands[pack], at);
    });
  }

  template <class Use>
  __device__ __forceinline__ void use(Operands (&operands)[kPacks], int step,
                                      const Use& use_pack) const {
    cuda::wait_for_copy_groups(kRingSlots - 1);
    for_each_pack(step, [&](int pack, int64_t at) {
      Operands whole = operands[pack];
      read(whole, step, pack);
      use_pack(whole, at);
    });
  }

  const E& elements_;
  const HeldSplit& split_;
  int64_t first_;
  unsigned stride_, count_;
  Registers<kParked> parked_{};
};

}  // namespace ridgeline::norm
