// The product from sm_80 on, and float32's everywhere. A block computes one tile. All its threads
// copy a few stages ahead; a warp then takes 16 rows of every band, and its group's tokens.
//
// In a tile with slices, all warps have the same 16 rows, and take turns along the columns. Each
// finds its weights where its own rows would be, and its tokens as if it were a group.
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
    first_band_ = job.row * k.bands / k.slices;
    strip_ = job.row % k.slices;
    first_token_ = job.token * k.tokens;
  }

  __device__ __forceinline__ void run() {
    constexpr Kernel k = kernel_of<T, kTile>();
    const int own_tokens = threadIdx.x / (kGroupThreads / k.slices) * k.group_tokens();
    sums_.clear();
    // The first turns only copy. Later ones refill the stage that the turn before has used.
    const int ahead = (stages_ - 1) * k.depth;
    int filling = 0;
    for (int64_t block = -ahead; block < blocks(); block += k.depth) {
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
    if constexpr (k.slices > 1) {
      add_slices();
      if (threadIdx.x >= cuda::kWarp) return;
    }
    Corner corner = corner_of_thread(first_band_, first_token_ + own_tokens);
    corner.row += strip_ * kWarpRows;
    sums_.store(product_.epilogue, corner);
  }

 private:
  using Parts = Fragments<T>;
  static constexpr int kBands = kernel_of<T, kTile>().bands;
  static constexpr int kSums = kernel_of<T, kTile>().band_sums();
  static constexpr int kSlices = kernel_of<T, kTile>().slices;

  /// Of each slice.
  __device__ __forceinline__ int64_t blocks() const {
    return kSlices == 1 ? product_.packing.blocks : ceil_div(product_.packing.blocks, kSlices);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_level(int stage, int64_t first_block,
                                                 const Visit& visit) const {
    constexpr Kernel k = kernel_of<T, kTile>();
#pragma unroll 1
    for (int level = 0; level < k.depth && first_block + level < blocks(); ++level) {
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
    if constexpr (k.slices == 1) {
      copy_bands(stage, level, block);
    } else {
      copy_strips(stage + k.block_at(0, level), block);
    }
    copy_panel(stage + k.panel_at(level), block);
  }

  __device__ __forceinline__ void copy_bands(std::byte* stage, int level, int64_t block) const {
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
  }

  /// Puts one block together from the tile's rows in neighbouring blocks: the values, then the
  /// codes.
  __device__ __forceinline__ void copy_strips(std::byte* to, int64_t block) const {
    constexpr BlockShape kShape{sizeof(T)};
    constexpr int kValueBytes = kShape.value_bytes(), kCodeBytes = kShape.bytes() - kValueBytes;
    const Packing& packing = product_.packing;
    for_each_pack<kShape.bytes()>([&](int at) {
      const bool values = at < kValueBytes;
      const int strip_bytes = (values ? kValueBytes : kCodeBytes) / kSlices;
      const int slice =
          values ? at / (kValueBytes / kSlices) : (at - kValueBytes) / (kCodeBytes / kSlices);
      // A slice that overhangs gets zeros for values, but real codes.
      const int64_t wanted = block * kSlices + slice, real = std::min(wanted, packing.blocks - 1);
      const std::byte* from = product_.weight + packing.offset(first_band_, real) + at;
      cuda::copy_async(to + at, from + (strip_ - slice) * strip_bytes,
                       values && wanted != real ? 0 : int{kPackBytes});
    });
  }

  __device__ __forceinline__ void copy_panel(std::byte* panel, int64_t block) const {
    const Tokens& input = product_.input;
    for_each_pack<kernel_of<T, kTile>().panel_bytes()>([&](unsigned at) {
      constexpr BlockShape kShape{sizeof(T)};
      constexpr int kTokens = kernel_of<T, kTile>().tokens;
      const int line = at / kShape.token_bytes();
      const int slice = kSlices == 1 ? 0 : line / kTokens, token = line - slice * kTokens;
      const unsigned inner = at % kShape.token_bytes();
      const int64_t byte = (block * kSlices + slice) * kShape.token_bytes() + inner;
      const int64_t left =
          first_token_ + token < input.count ? input.columns * int{sizeof(T)} - byte : 0;
      cuda::copy_async(panel + kShape.panel_chunk(line, inner / kShape.chunk_bytes()) +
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

  /// Leaves the totals in the first warp, added in a fixed order.
  __device__ __forceinline__ void add_slices() {
    static_assert(kBands == 1 && kSlices * cuda::kWarp == kGroupThreads);
    auto* shared = reinterpret_cast<Sum<T>*>(cuda::aligned_shared_memory()) + threadIdx.x;
    __syncthreads();
    for (int i = 0; i < kSums; ++i) shared[i * kGroupThreads] = sums_.of[0][i];
    __syncthreads();
    if (threadIdx.x >= cuda::kWarp) return;
    for (int slice = 1; slice < kSlices; ++slice) {
      for (int i = 0; i < kSums; ++i) {
        sums_.of[0][i] = add_sums(sums_.of[0][i], shared[i * kGroupThreads + slice * cuda::kWarp]);
      }
    }
  }

  const Product& product_;
  int stages_;
  int strip_;  // which warp's rows of the band a tile with slices has
  int64_t first_band_, first_token_;
  ThreadSums<T, kBands, kSums> sums_;
};

template <class T, int kTile>
__global__ void __launch_bounds__(kTiles[kTile].threads(), kTiles[kTile].resident())
    warp_product(const __grid_constant__ Product product, const __grid_constant__ Plan plan) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  cuda::wait_for_previous_kernel();
  WarpTile<T, kTile>(product, plan).run();
#else
  __trap();
#endif
}

}  // namespace ridgeline::sparse
