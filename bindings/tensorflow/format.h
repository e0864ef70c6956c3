#pragma once

#include <string_view>

namespace ridgeline::tf_ops {

/// Where a `data_format` puts the axes of a tensor of rank 2 or more.
struct Axes {
  int sample;
  int channel;
};

inline Axes axes_of(std::string_view data_format, int rank) {
  if (data_format == "CHWN") return {.sample = rank - 1, .channel = 0};
  return {.sample = 0, .channel = data_format == "NHWC" ? rank - 1 : 1};
}

/// A backward op's inputs are dy, x, g, then b if the op takes an activation, then m and v.
inline bool backward_takes_bias(int num_inputs) { return num_inputs == 6; }

}  // namespace ridgeline::tf_ops
