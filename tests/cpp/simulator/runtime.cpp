#include "cuda/runtime.h"

#include "cpu/copy.h"
#include "cuda/ptx/bulk.cuh"

namespace ridgeline::cuda {

// All have few multiprocessors, so that a block gets several tiles of a small problem.
const Gpu& describe_gpu(int device) {
  static const std::array cards{Gpu{"Hopper", 90, 90, 2, 228 << 10, true, true, 1024},
                                Gpu{"small Ampere", 86, 80, 2, 100 << 10, true, false, 1024},
                                Gpu{"wider Hopper", 90, 90, 5, 228 << 10, true, true, 1 << 20}};
  return cards.at(device);
}

void copy(const StridedCopy& copy, int /*device*/, void* /*stream*/) { cpu::copy(copy, nullptr); }

double time_cold(const std::function<void()>& work, void* scratch, std::size_t scratch_bytes,
                 int /*device*/, void* /*stream*/) {
  std::memset(scratch, 0, scratch_bytes);
  work();
  return 0;
}

void push_range(const char* /*name*/) {}
void pop_range() {}

TensorMap map_rows(const void* data, int64_t rows, int64_t row_bytes, int64_t pitch, int box_rows,
                   int /*device*/) {
  if (!is_aligned(data, 16) || pitch % 16 != 0 || pitch < row_bytes || box_rows > 256 || rows < 1 ||
      row_bytes < 1) {
    throw std::runtime_error("the driver would refuse this tensor map");
  }
  const Rows described{static_cast<const std::byte*>(data), rows, row_bytes, pitch, box_rows};
  TensorMap map{};
  std::memcpy(&map, &described, sizeof(described));
  return map;
}

}  // namespace ridgeline::cuda
