#include "norm/problem.h"

#include <algorithm>
#include <utility>

namespace ridgeline::norm {
namespace {

// Merges the axes, slowest first, into slabs, repeats, slots and run. False if some are left.
bool collapse_axes(Problem& problem, const Dims& sizes, const AxisOrder& order, NormKind kind) {
  auto axis = order.begin();
  const auto take = [&](bool of_cells) {
    int64_t size = 1;
    for (; axis != order.end(); ++axis) {
      const bool is_cell_axis = *axis == 1 || (*axis == 0 && kind != NormKind::batch);
      if (is_cell_axis != of_cells) break;
      size *= sizes[*axis];
    }
    return size;
  };
  problem.slabs = take(true);
  problem.repeats = take(false);
  problem.slots = take(true);
  problem.run = take(false);
  if (problem.slots == 1) {  // the cells came first, so each is one run
    problem.slots = std::exchange(problem.slabs, 1);
    problem.run = problem.run * std::exchange(problem.repeats, 1);
  }
  problem.width = problem.slots * problem.run;
  problem.channel_major =
      problem.samples > 1 && std::ranges::find(order, 1) < std::ranges::find(order, 0);
  return axis == order.end();
}

}  // namespace

Description describe(const ConstTensorView& input, const NormOptions& options) {
  Problem problem{.dtype = input.dtype,
                  .samples = options.kind == NormKind::batch ? 1 : input.sizes[0],
                  .channels = input.sizes[1],
                  .groups = input.sizes[1]};
  if (options.kind == NormKind::group) {
    problem.groups = options.num_groups;
    problem.group_size = problem.channels / problem.groups;
  }
  AxisOrder order = memory_order(input.sizes, input.strides);
  if (!collapse_axes(problem, input.sizes, order, options.kind)) {
    order = contiguous_order(input.sizes);
    collapse_axes(problem, input.sizes, order, options.kind);
  }
  return {problem, dense_strides(input.sizes, order)};
}

}  // namespace ridgeline::norm
