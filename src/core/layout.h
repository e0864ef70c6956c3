// How a tensor's axes lie in memory.
#pragma once

#include <cstddef>
#include <vector>

#include "core/portable.h"
#include "ridgeline/tensor.h"

namespace ridgeline {

inline constexpr std::size_t kMaxRank = 64;

/// Axes from the slowest to the fastest. Those of size one have no place in memory and are absent.
using AxisOrder = std::vector<int>;

int64_t element_count(const Dims& sizes);

AxisOrder contiguous_order(const Dims& sizes);

/// The order that the strides suggest. Broadcast tensors count as contiguous.
AxisOrder memory_order(const Dims& sizes, const Dims& strides);

Dims dense_strides(const Dims& sizes, const AxisOrder& order);

/// Whether both sets of strides put every element in the same place.
bool same_layout(const Dims& sizes, const Dims& strides, const Dims& others);

/// A copy between two layouts, with neighbouring axes joined where both sides allow it.
struct StridedCopy {
  struct Axis {
    int64_t size, from_stride, to_stride;
  };

  const void* from;
  void* to;
  int element_bytes;
  /// At least two. `axes[0]` is the destination's fastest, and `axes[1]` the source's fastest
  /// among the rest.
  int rank;
  Axis axes[kMaxRank];
};

StridedCopy describe_copy(const ConstTensorView& from, const TensorView& to);

}  // namespace ridgeline
