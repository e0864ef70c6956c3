// Conversions between the dense, bitmask and packed layouts. Each is a job that one thread does for
// one quad of one row, the same code on the CPU and the GPU. Values move as plain bits.
#pragma once

#include <bit>
#include <cstdint>
#include <variant>

#include "sparse/packing.h"

namespace ridgeline::sparse {

/// Reads and writes the bits of elements whose width is known only at run time.
struct Elements {
  void* data;
  int bytes;

  RIDGELINE_INLINE std::uint32_t get(int64_t at) const {
    if (bytes == 1) return static_cast<const std::uint8_t*>(data)[at];
    if (bytes == 2) return static_cast<const std::uint16_t*>(data)[at];
    return static_cast<const std::uint32_t*>(data)[at];
  }

  RIDGELINE_INLINE void set(int64_t at, std::uint32_t bits) const {
    if (bytes == 1) static_cast<std::uint8_t*>(data)[at] = bits;
    if (bytes == 2) static_cast<std::uint16_t*>(data)[at] = bits;
    if (bytes == 4) static_cast<std::uint32_t*>(data)[at] = bits;
  }
};

struct Matrix {
  Elements elements;
  int64_t row_stride, column_stride;

  RIDGELINE_INLINE std::uint32_t get(int64_t row, int64_t column) const {
    return elements.get(row * row_stride + column * column_stride);
  }
  RIDGELINE_INLINE void set(int64_t row, int64_t column, std::uint32_t bits) const {
    elements.set(row * row_stride + column * column_stride, bits);
  }
};

/// Orders values as their magnitudes are ordered, with NaN last. Zero for both zeros.
RIDGELINE_INLINE std::uint32_t magnitude(std::uint32_t bits, DType dtype) {
  if (dtype == DType::int8) return bits < 128 ? bits : 256 - bits;
  return bits & (dtype == DType::float32     ? 0x7fffffffU
                 : element_bytes(dtype) == 2 ? 0x7fffU
                                             : 0x7fU);
}

RIDGELINE_INLINE bool is_nan(std::uint32_t bits, DType dtype) {
  const std::uint32_t largest = dtype == DType::float16         ? 0x7c00U
                                : dtype == DType::bfloat16      ? 0x7f80U
                                : dtype == DType::float8_e4m3fn ? 0x7eU
                                                                : 0x7f800000U;
  return magnitude(bits, dtype) > largest;
}

/// The default is the padding. Tensor cores need two different positions even between zeros.
struct Group {
  int first = 0, second = 1;
  std::uint32_t first_bits = 0, second_bits = 0;
};

struct DenseLayout {
  Matrix matrix;
  DType dtype;

  RIDGELINE_INLINE std::uint32_t get(int64_t row, int64_t group, int position) const {
    return matrix.get(row, group * kGroupColumns + position);
  }

  /// The two largest magnitudes, which in a 2:4 matrix are all that there is.
  RIDGELINE_INLINE Group read(int64_t row, int64_t group) const {
    Group kept{0, 1, get(row, group, 0), get(row, group, 1)};
    for (int position = 2; position < kGroupColumns; ++position) {
      const std::uint32_t bits = get(row, group, position);
      const std::uint32_t first = magnitude(kept.first_bits, dtype);
      const std::uint32_t second = magnitude(kept.second_bits, dtype);
      if (magnitude(bits, dtype) <= std::min(first, second)) continue;
      kept = first < second ? Group{kept.second, position, kept.second_bits, bits}
                            : Group{kept.first, position, kept.first_bits, bits};
    }
    return kept;
  }

  RIDGELINE_INLINE void write(int64_t row, int64_t group, const Group& kept) const {
    for (int position = 0; position < kGroupColumns; ++position) {
      const std::uint32_t bits = position == kept.first    ? kept.first_bits
                                 : position == kept.second ? kept.second_bits
                                                           : 0;
      matrix.set(row, group * kGroupColumns + position, bits);
    }
  }
};

struct BitmaskLayout {
  Matrix values, bitmask;

  RIDGELINE_INLINE std::uint32_t mask(int64_t row, int64_t group) const {
    return bitmask.get(row, group / 2) >> (group % 2 * 4) & 0xfU;
  }

  RIDGELINE_INLINE Group read(int64_t row, int64_t group) const {
    const std::uint32_t bits = mask(row, group);
    const int first = (bits & 1U) != 0 ? 0 : (bits & 2U) != 0 ? 1 : 2;
    const int second = bits >= 8 ? 3 : bits >= 4 ? 2 : 1;
    return {first, second, values.get(row, 2 * group), values.get(row, 2 * group + 1)};
  }

  /// Two groups share a byte. One job writes both, in order.
  RIDGELINE_INLINE void write(int64_t row, int64_t group, const Group& kept) const {
    const std::uint32_t bits = 1U << kept.first | 1U << kept.second;
    bitmask.set(row, group / 2, group % 2 == 0 ? bits : bitmask.get(row, group / 2) | bits << 4);
    values.set(row, 2 * group, kept.first_bits);
    values.set(row, 2 * group + 1, kept.second_bits);
  }
};

struct PackedLayout {
  std::byte* data;
  Packing packing;

  RIDGELINE_INLINE Elements values(const QuadPlace& place) const {
    return {data + place.values, packing.block.element_bytes};
  }
  RIDGELINE_INLINE Elements codes(const QuadPlace& place) const { return {data + place.codes, 2}; }
};

/// The matrix without its padding.
struct Extent {
  int64_t rows, groups;

  RIDGELINE_INLINE int64_t quads() const { return ceil_div(groups, kQuadGroups); }
  /// The groups that a quad really has.
  RIDGELINE_INLINE int groups_in(int64_t row, int64_t quad) const {
    return row < rows ? std::clamp<int64_t>(groups - quad * kQuadGroups, 0, int{kQuadGroups}) : 0;
  }
};

// Checks return the first bad column of their quad.
inline constexpr int64_t kNoFault = INT64_MAX;

struct FindNan {
  Extent extent;
  DenseLayout dense;

  RIDGELINE_INLINE int64_t operator()(int64_t row, int64_t quad) const {
    for (int i = 0; i < extent.groups_in(row, quad) * kGroupColumns; ++i) {
      const int64_t column = quad * kQuadColumns + i;
      if (is_nan(dense.matrix.get(row, column), dense.dtype)) return column;
    }
    return kNoFault;
  }
};

struct FindCrowdedGroup {
  Extent extent;
  DenseLayout dense;

  RIDGELINE_INLINE int64_t operator()(int64_t row, int64_t quad) const {
    for (int i = 0; i < extent.groups_in(row, quad); ++i) {
      const int64_t group = quad * kQuadGroups + i;
      int used = 0;
      for (int position = 0; position < kGroupColumns; ++position) {
        used += magnitude(dense.get(row, group, position), dense.dtype) != 0 ? 1 : 0;
      }
      if (used > 2) return group * kGroupColumns;
    }
    return kNoFault;
  }
};

struct FindBadMask {
  Extent extent;
  BitmaskLayout source;

  RIDGELINE_INLINE int64_t operator()(int64_t row, int64_t quad) const {
    constexpr unsigned kMasksOfTwo = 1 << 3 | 1 << 5 | 1 << 6 | 1 << 9 | 1 << 10 | 1 << 12;
    for (int i = 0; i < extent.groups_in(row, quad); ++i) {
      const int64_t group = quad * kQuadGroups + i;
      if ((kMasksOfTwo >> source.mask(row, group) & 1U) == 0) return group * kGroupColumns;
    }
    return kNoFault;
  }
};

struct Prune {
  Extent extent;
  DenseLayout from, to;

  RIDGELINE_INLINE void operator()(int64_t row, int64_t quad) const {
    for (int i = 0; i < extent.groups_in(row, quad); ++i) {
      to.write(row, quad * kQuadGroups + i, from.read(row, quad * kQuadGroups + i));
    }
  }
};

/// Runs over the padding too.
template <class Layout>
struct Pack {
  Extent extent;
  Layout from;
  PackedLayout to;

  RIDGELINE_INLINE void operator()(int64_t row, int64_t quad) const {
    const QuadPlace place = to.packing.place(row, quad);
    std::uint32_t codes = 0;
    for (int i = 0; i < kQuadGroups; ++i) {
      const Group kept =
          i < extent.groups_in(row, quad) ? from.read(row, quad * kQuadGroups + i) : Group{};
      to.values(place).set(2 * i, kept.first_bits);
      to.values(place).set(2 * i + 1, kept.second_bits);
      codes |= (kept.first | kept.second << 2) << 4 * i;
    }
    to.codes(place).set(0, codes);
  }
};

template <class Layout>
struct Unpack {
  Extent extent;
  PackedLayout from;
  Layout to;

  RIDGELINE_INLINE void operator()(int64_t row, int64_t quad) const {
    const QuadPlace place = from.packing.place(row, quad);
    const Elements values = from.values(place);
    const int codes = from.codes(place).get(0);
    for (int i = 0; i < extent.groups_in(row, quad); ++i) {
      to.write(
          row, quad * kQuadGroups + i,
          {codes >> 4 * i & 3, codes >> (4 * i + 2) & 3, values.get(2 * i), values.get(2 * i + 1)});
    }
  }
};

using Check = std::variant<FindNan, FindCrowdedGroup, FindBadMask>;
using Conversion = std::variant<Prune, Pack<DenseLayout>, Pack<BitmaskLayout>, Unpack<DenseLayout>,
                                Unpack<BitmaskLayout>>;

/// A fault's place as one number, so that the least is the first in reading order.
RIDGELINE_INLINE int64_t fault_index(const Extent& extent, int64_t row, int64_t column) {
  return row * extent.groups * kGroupColumns + column;
}

}  // namespace ridgeline::sparse
