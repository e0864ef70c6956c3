// The two passes of layer and RMS norm on PyTorch's tensors, for the ops and for the eager path.
#pragma once

#include <array>
#include <bitset>

#include "ridgeline/row_norm.h"
#include "tensors.h"

namespace ridgeline::pytorch::rows {

/// All that can have a gradient, in the order of the ops' arguments and of their gradient bits.
enum Operand : std::uint8_t { kInput, kWeight, kBias, kInputBias, kAdd, kScale, kShift, kOperands };
using Operands = std::array<MaybeRef, kOperands>;
using Gradients = std::array<MaybeTensor, kOperands>;

/// As `Options` in _row_norm/options.py.
struct Options {
  RowNormOptions norm;
  DType out_dtype;
  /// The output's rows are contiguous and in order, whatever the input's layout.
  bool contiguous;
  bool returns_sum;
};

/// Takes the fields in Python's order, from `integer()`, `real()` and `flag()`.
Options read_options(const auto& integer, const auto& real, const auto& flag) {
  return {{.kind = static_cast<RowNormKind>(integer()),
           .first_axis = integer(),
           .axis_count = integer(),
           .eps = real(),
           .min_deviation = real(),
           .weight_offset = real(),
           .scale_offset = real(),
           .activation = static_cast<Activation>(integer()),
           .negative_slope = real()},
          floating_dtype("row_norm", integer()),
          flag(),
          flag()};
}

enum Result : std::uint8_t { kOutput, kSum, kStatistics, kResults };
using Results = std::array<MaybeTensor, kResults>;

/// There is a sum if it is returned, or if backward would otherwise need both of its terms.
Results forward(const Operands& operands, const Options& options, bool save);

/// What backward must know about the terms of a sum that it gets in their place.
struct Terms {
  DType input, add;
};

/// With `terms`, the input is their sum.
Gradients backward(TensorRef grad_output, const MaybeRef& grad_sum, const Operands& operands,
                   TensorRef statistics, const RowNormOptions& options,
                   const std::optional<Terms>& terms, std::bitset<kOperands> wanted);

}  // namespace ridgeline::pytorch::rows
