// Weight norm: g * v / (norm(v) + eps), the norm taken over every axis but one.
//
// A call takes any number of weights on one device, of any shapes, strides and floating dtypes, and
// runs the small ones together. Results must not overlap other arguments. Bad arguments throw
// std::invalid_argument before anything is written; CUDA failures throw std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "ridgeline/context.h"
#include "ridgeline/export.h"
#include "ridgeline/tensor.h"

namespace ridgeline {

struct WeightNormOptions {
  double eps = 0;
};

struct WeightNormForwardArgs {
  ConstTensorView v{};
  /// A value per position on the axis: a vector, or v's shape with ones on the other axes.
  /// v's dtype, or float32.
  ConstTensorView g{};
  /// Negative counts from the end. Absent takes one norm of the whole tensor.
  std::optional<std::int64_t> axis{};
  TensorView output{};
  /// For backward; inference leaves it out. Shaped as g may be. float32, or float64 if v is.
  std::optional<TensorView> norms{};
};

struct WeightNormBackwardArgs {
  ConstTensorView grad_output{};
  ConstTensorView v{}, g{};
  std::optional<std::int64_t> axis{};
  ConstTensorView norms{};
  /// Only those that are present are computed.
  std::optional<TensorView> grad_v{}, grad_g{};
};

RIDGELINE_API std::size_t weight_norm_forward_workspace(
    std::span<const WeightNormForwardArgs> weights, const WeightNormOptions& options);
RIDGELINE_API void weight_norm_forward(std::span<const WeightNormForwardArgs> weights,
                                       const WeightNormOptions& options, const Context& context);

RIDGELINE_API std::size_t weight_norm_backward_workspace(
    std::span<const WeightNormBackwardArgs> weights, const WeightNormOptions& options);
RIDGELINE_API void weight_norm_backward(std::span<const WeightNormBackwardArgs> weights,
                                        const WeightNormOptions& options, const Context& context);

}  // namespace ridgeline
