#include "cpu/copy.h"

#include <cstring>

#include "core/copy_tile.h"
#include "cpu/parallel.h"

namespace ridgeline::cpu {
namespace {

constexpr int kSide = 64;

template <int kBytes>
void copy_tiles(const StridedCopy& copy, ThreadPool* threads) {
  const StridedCopy::Axis x = copy.axes[0];
  const StridedCopy::Axis y = copy.axes[1];
  const int64_t tiles = CopyTile::count(copy, kSide, kSide);
  for_each_task(threads, tiles, int64_t{kSide} * kSide, [&](int64_t index) {
    const CopyTile tile(copy, kSide, kSide, index);
    for (int j = 0; j < tile.sizes[1]; ++j) {
      const char* from =
          static_cast<const char*>(copy.from) + (tile.from + j * y.from_stride) * kBytes;
      char* to = static_cast<char*>(copy.to) + (tile.to + j * y.to_stride) * kBytes;
      for (int i = 0; i < tile.sizes[0]; ++i) {
        std::memcpy(to + i * x.to_stride * kBytes, from + i * x.from_stride * kBytes, kBytes);
      }
    }
  });
}

}  // namespace

void copy(const StridedCopy& copy, ThreadPool* threads) {
  switch (copy.element_bytes) {
    case 1:
      return copy_tiles<1>(copy, threads);
    case 2:
      return copy_tiles<2>(copy, threads);
    case 4:
      return copy_tiles<4>(copy, threads);
    default:
      return copy_tiles<8>(copy, threads);
  }
}

}  // namespace ridgeline::cpu
