// The plan for the kernel that takes many weights at once.
//
// A dense weight is an array [outer][slices][inner], and a *slice* is the values under one norm.
#pragma once

#include <optional>
#include <span>

#include "core/divisor.h"
#include "core/layout.h"
#include "core/table.h"

namespace ridgeline::weight_norm {

inline constexpr int kThreads = 256;
/// Units that a thread keeps in registers between its two passes. It reads any others again.
inline constexpr int kHeld = 6;

/// How one weight's slices are dealt to threads.
struct SliceSplit {
  int slices = 0;
  /// In a slice, and in each of its runs. A unit is a pack if `vectors`, and otherwise an element.
  int units = 0;
  Divisor run_units;
  bool vectors = false;
  /// The bits of a thread's index that number it among those who share its slice.
  std::uint8_t first_lane_bit = 0, lane_bits = 0;

  int64_t blocks() const { return ceil_div(slices, kThreads >> lane_bits); }
};

/// Empty if the weight is better off with the whole card to itself. `aligned`: its large tensors
/// start on pack boundaries. `crowded`: the call has enough weights that launches count for more.
std::optional<SliceSplit> split_slices(const ConstTensorView& v, int axis, bool aligned,
                                       bool crowded);

struct Weight {
  const void* v;
  const void* grad_output;  // null in forward
  void* result;             // the output or v's gradient, if wanted
  Table g, norms, grad_g;
  SliceSplit split;
};

/// All `weights` are of `dtype`.
void run_on_gpu(std::span<const Weight> weights, DType dtype, double eps, int device, void* stream);

}  // namespace ridgeline::weight_norm
