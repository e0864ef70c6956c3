#include "core/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/number.h"

namespace ridgeline {

int64_t element_count(const Dims& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

AxisOrder contiguous_order(const Dims& sizes) {
  AxisOrder order;
  order.reserve(sizes.size());
  for (int axis = 0; axis < std::ssize(sizes); ++axis) {
    if (sizes[axis] != 1) order.push_back(axis);
  }
  return order;
}

AxisOrder memory_order(const Dims& sizes, const Dims& strides) {
  AxisOrder order = contiguous_order(sizes);
  if (std::ranges::none_of(order, [&](int axis) { return strides[axis] == 0; })) {
    std::ranges::sort(order, {}, [&](int axis) { return std::pair(-strides[axis], axis); });
  }
  return order;
}

Dims dense_strides(const Dims& sizes, const AxisOrder& order) {
  Dims strides(sizes.size(), 1);
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = stride;
    stride *= sizes[*axis];
  }
  return strides;
}

bool same_layout(const Dims& sizes, const Dims& strides, const Dims& others) {
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] > 1 && strides[axis] != others[axis]) return false;
  }
  return true;
}

StridedCopy describe_copy(const ConstTensorView& from, const TensorView& to) {
  StridedCopy copy{from.data, to.data, element_bytes(to.dtype), 0, {}};
  const AxisOrder order = memory_order(to.sizes, to.strides);
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    const StridedCopy::Axis next{to.sizes[*axis], from.strides[*axis], to.strides[*axis]};
    StridedCopy::Axis* last = copy.rank > 0 ? &copy.axes[copy.rank - 1] : nullptr;
    if (last != nullptr && next.from_stride == last->size * last->from_stride &&
        next.to_stride == last->size * last->to_stride) {
      last->size *= next.size;
    } else {
      copy.axes[copy.rank++] = next;
    }
  }
  while (copy.rank < 2) copy.axes[copy.rank++] = {1, 0, 0};
  std::iter_swap(copy.axes + 1, std::ranges::min_element(copy.axes + 1, copy.axes + copy.rank, {},
                                                         &StridedCopy::Axis::from_stride));
  return copy;
}

}  // namespace ridgeline
