// How a 2:4 matrix lies in memory. One packing serves the CPU and both kinds of tensor core.
//
// Four neighbours in a row are a group: two stored values, and a code with their positions. Four
// groups are a quad. 64 rows are a band, which is a run of blocks along the columns. A block is
// what shared memory must hold for two tensor-core steps, so one plain copy fetches it: the values,
// already swizzled, then the codes, in the order of the threads that pass them.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/number.h"

namespace ridgeline::sparse {

inline constexpr int kPackingVersion = 1;

inline constexpr int kGroupColumns = 4;
inline constexpr int kQuadGroups = 4;
inline constexpr int kQuadColumns = kQuadGroups * kGroupColumns;
inline constexpr int kBandRows = 64;
inline constexpr int kWarpRows = 16;
inline constexpr int kBlockSteps = 2;
inline constexpr int kGroupThreads = 128;

/// A block's sizes. float32 is arranged like the 16-bit types, at twice their width.
struct BlockShape {
  int element_bytes;

  RIDGELINE_INLINE constexpr int columns() const { return element_bytes == 1 ? 128 : 64; }
  /// What swizzling moves as a whole: a quarter of a stored row, or an eighth of a token.
  RIDGELINE_INLINE constexpr int chunk_bytes() const { return element_bytes == 4 ? 32 : 16; }
  RIDGELINE_INLINE constexpr int token_bytes() const { return 8 * chunk_bytes(); }
  RIDGELINE_INLINE constexpr int value_bytes() const { return kBandRows * 4 * chunk_bytes(); }
  RIDGELINE_INLINE constexpr int bytes() const { return value_bytes() + kBandRows * columns() / 8; }

  /// Where a chunk of the tensor cores' row `line` starts: the hardware's 64-byte swizzle.
  RIDGELINE_INLINE constexpr int value_chunk(int line, int chunk) const {
    return (line * 4 + (chunk ^ (line >> 1 & 3))) * chunk_bytes();
  }

  /// The same in a panel, the input's columns opposite one block: the 128-byte swizzle.
  RIDGELINE_INLINE constexpr int panel_chunk(int token, int chunk) const {
    return (token * 8 + (chunk ^ (token & 7))) * chunk_bytes();
  }

  /// Where the codes are that a thread passes to a step. In 16 bits one word serves both steps.
  RIDGELINE_INLINE constexpr int code_word(int thread, int step) const {
    return value_bytes() + 4 * (element_bytes == 1 ? 2 * thread + step : thread);
  }
};

/// A thread gets the sums of the lines g and g + 8 of its warp. Those hold neighbouring rows, so it
/// can store them together.
RIDGELINE_INLINE constexpr int line_of_row(int row) {
  return row / kWarpRows * kWarpRows + row % kWarpRows / 2 + row % 2 * 8;
}

/// Byte offsets of a quad's eight values and of its 16 bits of codes.
struct QuadPlace {
  int64_t values, codes;
};

RIDGELINE_INLINE constexpr QuadPlace place_in_block(BlockShape block, int row, int quad) {
  const int line = line_of_row(row);
  const int first_thread = row / 2 * 4;
  if (block.element_bytes == 1) {
    const int thread = first_thread + quad / 2 % 2 * 2 + row % 2;
    return {block.value_chunk(line, quad / 2) + quad % 2 * 8,
            block.code_word(thread, quad / 4) + quad % 2 * 2};
  }
  return {block.value_chunk(line, quad), block.code_word(first_thread + quad, 0) + row % 2 * 2};
}

struct Packing {
  BlockShape block;
  int64_t bands, blocks;  // blocks in a band

  Packing(int64_t rows, int64_t columns, DType dtype)
      : block{element_bytes(dtype)},
        bands(ceil_div(rows, kBandRows)),
        blocks(ceil_div(columns, block.columns())) {}

  RIDGELINE_INLINE int64_t offset(int64_t band, int64_t index) const {
    return (band * blocks + index) * block.bytes();
  }
  RIDGELINE_INLINE int64_t bytes() const { return offset(bands, 0); }
  RIDGELINE_INLINE int block_quads() const { return block.columns() / kQuadColumns; }

  RIDGELINE_INLINE QuadPlace place(int64_t row, int64_t quad) const {
    const int64_t start = offset(row / kBandRows, quad / block_quads());
    const QuadPlace inner = place_in_block(block, row % kBandRows, quad % block_quads());
    return {start + inner.values, start + inner.codes};
  }
};

/// Calls `visit` with a value of the type that a sparse matrix's `dtype` names.
template <class Visit>
decltype(auto) with_element(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::float16:
      return visit(Half{});
    case DType::bfloat16:
      return visit(BFloat16{});
    case DType::int8:
      return visit(std::int8_t{});
    case DType::float8_e4m3fn:
      return visit(Float8{});
    default:
      return visit(float{});
  }
}

/// The type in which products of T are added up.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, std::int8_t>, std::int32_t, float>;

/// Integers wrap, as they do in the tensor cores.
template <class S>
RIDGELINE_INLINE S add_sums(S a, S b) {
  if constexpr (std::is_integral_v<S>) return static_cast<std::uint32_t>(a) + b;
  return a + b;
}

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, Half>          ? DType::float16
                                  : std::is_same_v<T, BFloat16>    ? DType::bfloat16
                                  : std::is_same_v<T, std::int8_t> ? DType::int8
                                  : std::is_same_v<T, Float8>      ? DType::float8_e4m3fn
                                                                   : DType::float32;

}  // namespace ridgeline::sparse
