#pragma once

#include <algorithm>

#include "core/layout.h"

namespace ridgeline {

/// A rectangle on the first two axes of a copy, so that both sides move whole cache lines.
struct CopyTile {
  int64_t from = 0, to = 0;  // element offsets of the corner
  int sizes[2] = {};

  static int64_t count(const StridedCopy& copy, int width, int height) {
    int64_t tiles = ceil_div(copy.axes[0].size, width) * ceil_div(copy.axes[1].size, height);
    for (int i = 2; i < copy.rank; ++i) tiles *= copy.axes[i].size;
    return tiles;
  }

  RIDGELINE_INLINE CopyTile(const StridedCopy& copy, int width, int height, int64_t index) {
    sizes[0] = advance(copy.axes[0], width, index);
    sizes[1] = advance(copy.axes[1], height, index);
    for (int i = 2; i < copy.rank; ++i) advance(copy.axes[i], 1, index);
  }

 private:
  RIDGELINE_INLINE int advance(const StridedCopy::Axis& axis, int step, int64_t& index) {
    const int64_t steps = ceil_div(axis.size, step);
    const int64_t position = index % steps * step;
    index /= steps;
    from += position * axis.from_stride;
    to += position * axis.to_stride;
    return static_cast<int>(std::min<int64_t>(step, axis.size - position));
  }
};

}  // namespace ridgeline
