#pragma once

#include "cuda/operand.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "sparse/cuda/schedule.cuh"
#include "sparse/cuda/sums.cuh"

namespace ridgeline::sparse {

/// A thread of a warpgroup that multiplies straight from the ring. The warpgroup holds the sums of
/// its own bands and all the tile's tokens.
template <class T, int kTile>
class Multiplier : Schedule {
 public:
  __device__ __forceinline__ Multiplier(const Schedule& schedule, int group)
      : Schedule(schedule), group_(group) {}

  __device__ __forceinline__ void run() {
    constexpr Kernel k = kernel_of<T, kTile>();
    cuda::wait_for_previous_kernel();
    for (unsigned index = first_piece(); index < plan_.pieces(); index += plan_.clusters) {
      const Piece piece = piece_at(index);
      const int bands = piece.halved ? 1 : kBands;
      const int64_t band = piece.band + group_ * bands;
      if constexpr (k.can_split()) prefetch_terms(product_.epilogue, corner_of_thread(band, 0));
      sums_.clear();
      // Two loops, since a branch among the multiplies would make them run one at a time.
      if (piece.halved) {
        for (int left = end_ - first_; left > 0; left -= k.depth) drain<1>(left);
      } else {
        for (int left = end_ - first_; left > 0; left -= k.depth) drain<kBands>(left);
      }
      if constexpr (k.can_split()) {
        if (split_ > 0) return send_sums();
        if (plan_.splits > 1) add_received_sums();
      }
      sums_.store(product_.epilogue, corner_of_thread(band, piece.token), bands);
    }
  }

 private:
  static constexpr int kBands = kernel_of<T, kTile>().group_bands();
  static constexpr int kSums = kernel_of<T, kTile>().band_sums();
  static constexpr int kPatches = kSums / kPatchSums;

  struct alignas(kPackBytes) Patch {
    Sum<T> at[kPatchSums];
  };

  /// Multiplies the next stage, which holds `left` levels if that is less than all, and frees it.
  template <int kUsedBands>
  __device__ __forceinline__ void drain(int left) {
    constexpr Kernel k = kernel_of<T, kTile>();
    constexpr int kRun = k.restarts_sums() ? kFloat8Run : k.depth;
    filled().wait(round_);
    __syncwarp();
    if (k.depth == 1 || left >= k.depth) {
#pragma unroll
      for (int level = 0; level < k.depth; level += kRun) multiply<kUsedBands, kRun>(level);
    } else {
#pragma unroll 1
      for (int level = 0; level < left; ++level) multiply<kUsedBands, 1>(level);
    }
    // Each lane has read codes from this block's stage. Only the tensor cores read what is shared.
    emptied().arrive_in(split_ + sharer_);
    if (plan_.sharers > 1 && thread_ % cuda::kWarp == 0) emptied().arrive_in(1 - sharer_);
    next_stage();
  }

  template <int kUsedBands, int kLevels>
  __device__ __forceinline__ void multiply(int first_level) {
    constexpr Kernel k = kernel_of<T, kTile>();
    constexpr int kSteps = kLevels * kBlockSteps;
    const std::byte* blocks = stage() + k.block_at(group_ * kUsedBands, first_level);
    const cuda::Operand<64> weights(blocks);
    const cuda::Operand<128> tokens(stage() + k.panel_at(first_level));
    const auto block_of = [k](int band, int step) {
      return k.block_at(band, step / kBlockSteps) - k.block_at(0, 0);
    };

    std::uint32_t codes[kUsedBands][kSteps];
#pragma unroll
    for (int i = 0; i < kUsedBands * kSteps; ++i) {
      const int band = i / kSteps, step = i % kSteps;
      codes[band][step] = load_codes<T>(blocks + block_of(band, step), step % kBlockSteps, thread_);
    }
    const auto start = [&, k](Sum<T>(&sums)[kSums], int band, bool adds) {
      unrolled<kSteps>([&]<int kStep>(Index<kStep>) {
        constexpr int kHalf = kStep % kBlockSteps;
        cuda::warpgroup_multiply<T, kSelector<T, kHalf>>(
            sums, weights.at(block_of(band, kStep) + 32 * kHalf),
            tokens.at(k.panel_at(kStep / kBlockSteps) + 64 * kHalf), codes[band][kStep],
            adds || kStep > 0);
      });
    };

    if constexpr (k.restarts_sums()) {
      unrolled<kUsedBands>([&](int band) {
        cuda::pin(run_sums_);
        cuda::begin_multiplies();
        start(run_sums_, band, false);
        cuda::end_multiplies();
        cuda::pin(run_sums_);
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums_.of[band][i] += run_sums_[i];
      });
    } else {
      unrolled<kUsedBands>([&](int band) { cuda::pin(sums_.of[band]); });
      cuda::begin_multiplies();
      unrolled<kUsedBands>([&](int band) { start(sums_.of[band], band, true); });
      cuda::end_multiplies();
      unrolled<kUsedBands>([&](int band) { cuda::pin(sums_.of[band]); });
    }
  }

  __device__ __forceinline__ Patch& inbox(int split, int patch) const {
    constexpr int kThreads = kernel_of<T, kTile>().computing_threads();
    static_assert(kBands == 1);
    return reinterpret_cast<Patch*>(
        after_ring())[((split - 1) * kPatches + patch) * kThreads + threadIdx.x];
  }

  __device__ __forceinline__ void send_sums() const {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const Sum<T>* at = sums_.of[0] + patch * kPatchSums;
      cuda::send(0, &inbox(split_, patch), std::bit_cast<uint4>(Patch{at[0], at[1], at[2], at[3]}),
                 signals().partial_sums);
    }
  }

  // In the order of the ranks, so the bits do not depend on who was first.
  __device__ __forceinline__ void add_received_sums() {
    constexpr int kBytes = kernel_of<T, kTile>().sums_bytes();
    cuda::CopySignal& received = signals().partial_sums;
    if (threadIdx.x == 0) received.arrive_announcing((plan_.splits - 1) * kBytes);
    received.wait<true>(0);
#pragma unroll 1
    for (int split = 1; split < plan_.splits; ++split) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        sums_.of[0][i] = add_sums(sums_.of[0][i], inbox(split, i / kPatchSums).at[i % kPatchSums]);
      }
    }
  }

  int group_;
  unsigned thread_ = cuda::held_thread() % kGroupThreads;
  ThreadSums<T, kBands, kSums> sums_;
  Sum<T> run_sums_[kSums] = {};
};

}  // namespace ridgeline::sparse
