#include "weight_norm/slices.h"

#include <algorithm>
#include <bit>
#include <climits>

#include "weight_norm/validate.h"

namespace ridgeline::weight_norm {
namespace {

constexpr int kThreadBits = std::countr_zero(unsigned{kThreads});
constexpr int kSectorBytes = 32;
// Past these limits, a weight's strided or serial reads would hold up the launch.
constexpr int64_t kSmallBytes = 8 << 20;
constexpr int kUnitsAlone = 16;  // per thread
constexpr int kUnitsInCrowd = 256;

// The elements that lie together after the axis, or nothing if v has gaps or overlaps.
std::optional<int64_t> inner_size(const ConstTensorView& v, int axis, int64_t size) {
  int64_t covered = 1;
  // The usual case needs no sorting.
  for (int64_t i = std::ssize(v.sizes) - 1; i >= 0; --i) {
    if (v.strides[i] == covered) covered *= v.sizes[i];
  }
  if (covered != size &&
      !same_layout(v.sizes, v.strides, dense_strides(v.sizes, memory_order(v.sizes, v.strides)))) {
    return {};
  }
  return axis == kWhole || v.sizes[axis] == 1 ? size : v.strides[axis];
}

}  // namespace

std::optional<SliceSplit> split_slices(const ConstTensorView& v, int axis, bool aligned,
                                       bool crowded) {
  const int64_t size = element_count(v.sizes);
  const auto inner = size > 0 && size <= INT_MAX / 2 ? inner_size(v, axis, size) : std::nullopt;
  if (!inner) return {};

  const int bytes = element_bytes(v.dtype);
  const int pack = aligned && *inner * bytes % kPackBytes == 0 ? kPackBytes / bytes : 1;
  const int64_t slices = axis == kWhole ? 1 : v.sizes[axis];
  SliceSplit split{.slices = static_cast<int>(slices),
                   .units = static_cast<int>(size / slices / pack),
                   .run_units = *inner / pack,
                   .vectors = pack > 1};
  const bool one_run = split.units == split.run_units;

  // With short runs, neighbouring threads take neighbouring slices, so that they share sectors.
  const int64_t side_by_side =
      one_run ? 1 : std::min(ceil_div(kSectorBytes, *inner * bytes), slices);
  const auto bits_for = [](int64_t count) {
    return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(count - 1)));
  };
  const int lane_bits =
      std::min(bits_for(ceil_div(split.units, kHeld)), kThreadBits - bits_for(side_by_side));
  split.lane_bits = lane_bits;
  split.first_lane_bit = side_by_side > 1 ? kThreadBits - lane_bits : 0;

  const bool streams = one_run && split.vectors;
  const int64_t units_per_thread = ceil_div(split.units, 1 << lane_bits);
  if (!streams && size * bytes > kSmallBytes) return {};
  if (units_per_thread > (crowded ? kUnitsInCrowd : kUnitsAlone)) return {};
  return split;
}

}  // namespace ridgeline::weight_norm
