#pragma once

#include "sparse/cuda/schedule.cuh"

namespace ridgeline::sparse {

/// The one thread of a Hopper block that has the copy engine fill the ring.
template <class T, int kTile>
class Loader : Schedule {
 public:
  __device__ __forceinline__ Loader(const Schedule& schedule, const cuda::TensorMap& tokens)
      : Schedule(schedule), tokens_(tokens) {}

  __device__ __forceinline__ void run() {
    constexpr Kernel k = kernel_of<T, kTile>();
    begin_piece(first_piece());
    warm_cache();
    cuda::wait_for_previous_kernel();
    for (unsigned index = first_piece(); index < plan_.pieces(); index += plan_.clusters) {
      begin_piece(index);
      for (int block = first_; block < end_; block += k.depth) fill(block);
    }
    // Any earlier, the next product would warm its cache at the cost of this one's loads.
    cuda::allow_next_kernel();
    // The other sharer signals into this block, which must not end before it has.
    for (int i = 0; plan_.sharers > 1 && i < plan_.stages; ++i) {
      emptied().wait(round_ - 1);
      next_stage();
    }
  }

 private:
  /// Keeps memory busy from one product's last load to the next one's first. More is slower.
  static constexpr int kWarmLevels = 8;

  __device__ __forceinline__ void begin_piece(unsigned index) {
    constexpr Kernel k = kernel_of<T, kTile>();
    const Packing& packing = product_.packing;
    const Piece piece = piece_at(index);
    const int64_t band = std::min(piece.band, packing.bands - 1);
    weights_ = product_.weight + packing.offset(band, 0);
    bands_ = piece.halved ? k.bands / 2 : k.bands;
    real_bands_ = std::min<int64_t>(packing.bands - band, int{k.bands});
    token_ = piece.token;
  }

  // A tile that overhangs repeats the last band, since zeros are no legal codes.
  template <class Visit>
  __device__ __forceinline__ void for_each_band(int block, const Visit& visit) const {
    constexpr Kernel k = kernel_of<T, kTile>();
    const std::byte* from = weights_ + int64_t{block} * k.block.bytes();
#pragma unroll 1
    for (int band = 0; band < bands_; ++band) {
      visit(band, from);
      if (band + 1 < real_bands_) from += product_.packing.blocks * k.block.bytes();
    }
  }

  // Safe while the kernel ahead still runs, because its writes go through L2 too.
  __device__ __forceinline__ void warm_cache() const {
    constexpr Kernel k = kernel_of<T, kTile>();
    cuda::prefetch_map(tokens_);
    const int bytes = std::min(end_ - first_, int{kWarmLevels}) * k.block.bytes();
    if (bytes == 0 || token_ > 0) return;
    for_each_band(first_, [&](int, const std::byte* from) { cuda::prefetch_to_l2(from, bytes); });
  }

  __device__ __forceinline__ void fill(int block) {
    constexpr Kernel k = kernel_of<T, kTile>();
    const int levels = k.depth == 1 ? 1 : std::min(int{k.depth}, end_ - block);
    emptied().wait(round_ - 1);
    const int box_bytes = plan_.box_tokens * cuda::kBoxBytes;
    filled().arrive_announcing(levels * (plan_.sharers * box_bytes + bands_ * k.block.bytes()));
    for_each_band(block, [&, k](int band, const std::byte* from) {
      cuda::copy_bulk(stage() + k.block_at(band, 0), from, levels * k.block.bytes(),
                      plan_.token_jobs == 1, filled());
    });
    // Each sharer fetches half of the tokens, for both.
#pragma unroll 1
    for (int level = 0; level < levels; ++level) {
      cuda::copy_box(stage() + k.panel_at(level) + sharer_ * box_bytes, tokens_,
                     (block + level) * cuda::kBoxBytes, token_ + sharer_ * plan_.box_tokens,
                     plan_.sharers, filled());
    }
    next_stage();
  }

  const cuda::TensorMap& tokens_;
  const std::byte* weights_ = nullptr;
  int bands_ = 0, real_bands_ = 0, token_ = 0;
};

}  // namespace ridgeline::sparse
