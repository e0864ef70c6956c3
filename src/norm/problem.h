// The three norms as one computation.
//
// A *cell* is a channel of one sample (for batch norm, of all samples): the values that share a
// scale and shift. A *statistic* covers `group_size` neighbouring cells.
#pragma once

#include "core/divisor.h"
#include "core/layout.h"
#include "core/number.h"
#include "ridgeline/norm.h"

namespace ridgeline::norm {

struct Cell {
  int64_t sample, channel;
};

/// In memory, the values are an array [slabs][repeats][slots][run], and each (slab, slot) is a
/// cell.
///
///                     slabs  repeats  slots  run
///   channels-first      1       1      N C    S       batch norm: 1, N, C, S
///   channels-last       N       S       C     1       batch norm: 1, N S, C, 1
///   CHWN                C       S       N     1       batch norm: 1, 1, C, S N
struct Problem {
  DType dtype = DType::float32;
  Divisor samples, channels, groups, group_size;
  Divisor slabs, repeats, slots, run;
  Divisor width;               // slots * run
  bool channel_major = false;  // cells lie in (channel, sample) order

  RIDGELINE_INLINE int64_t cells() const { return samples * channels; }
  RIDGELINE_INLINE int64_t statistics() const { return samples * groups; }
  RIDGELINE_INLINE int64_t slab_size() const { return repeats * width; }
  RIDGELINE_INLINE int64_t size() const { return slabs * slab_size(); }
  RIDGELINE_INLINE int64_t values_per_statistic() const { return group_size * repeats * run; }

  RIDGELINE_INLINE int64_t index_of(Cell cell) const {
    return cell.sample * channels + cell.channel;
  }
  RIDGELINE_INLINE Cell cell_at(int64_t index) const {
    return {index / channels, index % channels};
  }
  RIDGELINE_INLINE int64_t group_of(Cell cell) const { return cell.channel / group_size; }

  /// The cell that owns a column of a slab, seen as a matrix [repeats][width].
  RIDGELINE_INLINE Cell cell_of_column(int64_t slab, int64_t column) const {
    const int64_t slot = slab * slots + column / run;
    const Divisor& inner = channel_major ? samples : channels;
    const int64_t major = slot / inner;
    const int64_t minor = slot - major * inner;
    return channel_major ? Cell{minor, major} : Cell{major, minor};
  }

  /// Where one of a cell's runs starts.
  RIDGELINE_INLINE int64_t offset_of_run(Cell cell, int64_t repeat) const {
    const int64_t slot = channel_major ? cell.channel * samples + cell.sample : index_of(cell);
    return (slot + (slot / slots * (repeats - 1) + repeat) * slots) * run;
  }
};

/// Whether the mean takes an input bias out again, which leaves that bias no gradient.
RIDGELINE_INLINE bool bias_cancels(const Problem& problem, bool frozen) {
  return !frozen && problem.group_size == 1;
}

struct Description {
  Problem problem;
  /// The dense layout that kernels work in: the input's, unless that fits no problem.
  Dims strides;
};

/// The input and options must be valid.
Description describe(const ConstTensorView& input, const NormOptions& options);

/// A GPU's mask has a byte for each pack of the working layout, and in it a bit for each element.
/// Its length is a whole number of words, since GPU atomics write no less. A CPU's needs no more.
inline int64_t mask_bytes(int64_t elements, DType dtype) {
  return round_up(ceil_div(elements * element_bytes(dtype), kPackBytes), 4);
}

}  // namespace ridgeline::norm
