#pragma once

#include <cstdint>

namespace ridgeline::cuda {

/// Describes a matrix of bytes to Hopper's copy engine. A kernel takes it as a grid constant.
struct alignas(128) TensorMap {
  std::uint64_t opaque[16];
};

inline constexpr int kBoxBytes = 128;

/// For boxes of `box_rows` by `kBoxBytes`, which arrive with the 128-byte swizzle and with zeros
/// beyond the matrix. `data` and `pitch` are multiples of 16, and `device` is the current one.
TensorMap map_rows(const void* data, std::int64_t rows, std::int64_t row_bytes, std::int64_t pitch,
                   int box_rows, int device);

}  // namespace ridgeline::cuda
