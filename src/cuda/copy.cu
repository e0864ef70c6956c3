#include <bit>

#include "core/copy_tile.h"
#include "cuda/launch.cuh"
#include "cuda/runtime.h"

namespace ridgeline::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 16;
constexpr int kTileElements = kThreads * kPerThread;

// A block owns a tile, 2^width_bits wide. It reads along the source's faster axis and writes along
// the destination's, turning the tile in shared memory between the two.
template <class Word>
__global__ void __launch_bounds__(kThreads)
    copy_tiles(const __grid_constant__ StridedCopy copy, int width_bits) {
  __shared__ Word words[kTileElements + kTileElements / 32];
  const int height_bits = std::countr_zero(unsigned{kTileElements}) - width_bits;
  const int width = 1 << width_bits, height = 1 << height_bits;
  const CopyTile tile(copy, width, height, blockIdx.x);
  const StridedCopy::Axis x = copy.axes[0], y = copy.axes[1];
  const Word* from = static_cast<const Word*>(copy.from) + tile.from;
  Word* to = static_cast<Word*>(copy.to) + tile.to;
  // The padding spreads a column over the banks.
  const auto word = [&](int at) -> Word& { return words[at + at / 32]; };

  const bool turned = y.size > 1 && y.from_stride < x.from_stride;
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const int at = k * kThreads + threadIdx.x;
    const int i = turned ? at >> height_bits : at & (width - 1);
    const int j = turned ? at & (height - 1) : at >> width_bits;
    if (i < tile.sizes[0] && j < tile.sizes[1]) {
      word(j * width + i) = from[i * x.from_stride + j * y.from_stride];
    }
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const int at = k * kThreads + threadIdx.x;
    const int i = at & (width - 1), j = at >> width_bits;
    if (i < tile.sizes[0] && j < tile.sizes[1]) to[i * x.to_stride + j * y.to_stride] = word(at);
  }
}

}  // namespace

void copy(const StridedCopy& copy, int device, void* stream) {
  // Square, unless one axis is too short to fill its side.
  const auto side = [&](int axis) {
    return static_cast<int>(
        std::bit_ceil<std::uint64_t>(std::min<int64_t>(copy.axes[axis].size, 64)));
  };
  const int width = side(0) < 64 ? side(0) : kTileElements / side(1);
  const auto kernel = copy.element_bytes == 1   ? copy_tiles<std::uint8_t>
                      : copy.element_bytes == 2 ? copy_tiles<std::uint16_t>
                      : copy.element_bytes == 4 ? copy_tiles<std::uint32_t>
                                                : copy_tiles<std::uint64_t>;
  Launcher(device, stream, false)
      .launch(kernel, {CopyTile::count(copy, width, kTileElements / width), kThreads}, copy,
              std::countr_zero(static_cast<unsigned>(width)));
}

}  // namespace ridgeline::cuda
