// The product from sm_80 on, and float32's everywhere. A block computes one tile. All its threads
// copy a few stages ahead; a warp then takes 16 rows of every band, and its group's tokens.
#pragma once

#include "sparse/cuda/fragments.cuh"
#include "sparse/plan.h"

namespace ridgeline::sparse {

template <class T, int kTile>
class WarpTile {
 public:
  __device__ __forceinline__ WarpTile(const Product& product, const Plan& plan)
      : product_(product), stages_(plan.stages) {
    constexpr Kernel k = kernel_of<T, kTile>();
    const Job job = job_at(plan, blockIdx.x);
    first_band_ = job.row * k.bands;
    first_token_ = job.token * k.tokens;
  }

  __device__ __forceinline__ void run() {
    constexpr Kernel k = kernel_of<T, kTile>();
    const int own_tokens = threadIdx.x / kGroupThreads * k.group_tokens();
    const int64_t blocks = product_.packing.blocks;
    sums_.clear();
    // The first turns only copy. Later ones refill the stage that the turn before has used.
    const int ahead = (stages_ - 1) * k.depth;
    int filling = 0;
    for (int64_t block = -ahead; block < blocks; block += k.depth) {
      cuda::wait_for_copy_groups(stages_ - 2);
      __syncthreads();
      for_each_level(filling, block + ahead, [&](auto... place) { copy(place...); });
      cuda::close_copy_group();
      filling = filling + 1 < stages_ ? filling + 1 : 0;
      if (block < 0) continue;
      for_each_level(filling, block, [&](std::byte* stage, int level, int64_t) {
        multiply(stage, level, own_tokens);
      });
    }
    sums_.store(product_.epilogue, corner_of_thread(first_band_, first_token_ + own_tokens));
  }

 private:
  using Parts = Fragments<T>;
  static constexpr int kBands = kernel_of<T, kTile>().bands;
  static constexpr int kSums = kernel_of<T, kTile>().band_sums();

  template <class Visit>
  __device__ __forceinline__ void for_each_level(int stage, int64_t first_block,
                                                 const Visit& visit) const {
    constexpr Kernel k = kernel_of<T, kTile>();
#pragma unroll 1
    for (int level = 0; level < k.depth && first_block + level < product_.packing.blocks; ++level) {
      visit(cuda::aligned_shared_memory() + stage * k.stage_bytes(), level, first_block + level);
    }
  }

  /// Spreads `kBytes` over the block, a pack a thread.
  template <int kBytes, class Visit>
  static __device__ __forceinline__ void for_each_pack(const Visit& visit) {
    constexpr int kStride = kernel_of<T, kTile>().threads() * kPackBytes;
#pragma unroll
    for (int start = 0; start < kBytes; start += kStride) {
      const unsigned at = start + threadIdx.x * kPackBytes;
      if (start + kStride <= kBytes || at < kBytes) visit(at);
    }
  }

  __device__ __forceinline__ void copy(std::byte* stage, int level, int64_t block) const {
    constexpr Kernel k = kernel_of<T, kTile>();
    const Packing& packing = product_.packing;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      // A tile that overhangs repeats the last band, since zeros are no legal codes.
      const std::byte* from =
          product_.weight + packing.offset(std::min(first_band_ + band, packing.bands - 1), block);
      std::byte* to = stage + k.block_at(band, level);
      for_each_pack<k.block.bytes()>([&](unsigned at) { cuda::copy_async(to + at, from + at); });
    }

    const Tokens& input = product_.input;
    std::byte* panel = stage + k.panel_at(level);
    for_each_pack<k.panel_bytes()>([&](unsigned at) {
      constexpr BlockShape kShape{sizeof(T)};
      const int token = at / kShape.token_bytes();
      const unsigned inner = at % kShape.token_bytes();
      const int64_t byte = block * kShape.token_bytes() + inner;
      const int64_t left =
          first_token_ + token < input.count ? input.columns * int{sizeof(T)} - byte : 0;
      cuda::copy_async(panel + kShape.panel_chunk(token, inner / kShape.chunk_bytes()) +
                           inner % kShape.chunk_bytes(),
                       left > 0 ? input.at<std::byte>(first_token_ + token) + byte : input.data,
                       std::clamp<int64_t>(left, 0, int{kPackBytes}));
    });
  }

  __device__ __forceinline__ void multiply(const std::byte* stage, int level, int own_tokens) {
    unrolled<Parts::kSteps>([&]<int kStep>(Index<kStep>) {
      constexpr Kernel k = kernel_of<T, kTile>();
      typename Parts::Weights weights[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        weights[band] = Parts::load_weights(stage + k.block_at(band, level), kStep);
      }
#pragma unroll
      for (int patch = 0; patch < kSums / kPatchSums; ++patch) {
        const auto tokens =
            Parts::load_tokens(stage + k.panel_at(level), own_tokens + patch * kPatchTokens, kStep);
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          Parts::template multiply<kStep>(sums_.of[band] + patch * kPatchSums, weights[band],
                                          tokens);
        }
      }
    });
  }

  const Product& product_;
  int stages_;
  int64_t first_band_, first_token_;
  ThreadSums<Sum<T>, kBands, kSums> sums_;
};

template <class T, int kTile>
__global__ void __launch_bounds__(kTiles[kTile].threads(), kTiles[kTile].resident())
    warp_product(const __grid_constant__ Product product, const __grid_constant__ Plan plan) {
  cuda::wait_for_previous_kernel();
  WarpTile<T, kTile>(product, plan).run();
}

}  // namespace ridgeline::sparse
