// Layer and RMS norm:
//
//   sum = input + input_bias + add
//   output = activation((norm(sum) * (weight_offset + weight) + bias) * (scale_offset + scale)
//                       + shift)
//
// A *row* is the values that are normalised together. Either all tensors are float64, or each is
// any of float16, bfloat16 and float32. Results must not overlap other arguments. Bad arguments
// throw std::invalid_argument before anything is written; CUDA failures throw std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ridgeline/activation.h"
#include "ridgeline/context.h"
#include "ridgeline/export.h"
#include "ridgeline/tensor.h"

namespace ridgeline {

enum class RowNormKind : std::uint8_t { layer, rms };

constexpr const char* norm_name(RowNormKind kind) {
  return kind == RowNormKind::layer ? "layer_norm" : "rms_norm";
}

/// Pass the same options to a forward call and to its backward call.
struct RowNormOptions {
  RowNormKind kind = RowNormKind::layer;
  /// A row spans `axis_count` axes, from `first_axis` on. A negative axis counts from the end.
  std::int64_t first_axis = -1, axis_count = 1;
  /// A row is divided by max(sqrt(variance + eps), min_deviation).
  double eps = 1e-5, min_deviation = 0;
  /// Each applies only if its tensor is present.
  double weight_offset = 0, scale_offset = 1;
  /// Any but `prelu`.
  Activation activation = Activation::none;
  double negative_slope = 0.01;
};

struct RowNormForwardArgs {
  ConstTensorView input{};
  TensorView output{};
  /// Shaped like a row.
  std::optional<ConstTensorView> weight{}, bias{}, input_bias{};
  /// Of one shape, with the input's rank. A row's axes have their full size, and any other may
  /// be 1.
  std::optional<ConstTensorView> scale{}, shift{};
  std::optional<ConstTensorView> add{};
  /// float32 if `input` and `add` differ in dtype, and otherwise theirs. With `add` or `sum`, the
  /// sum is rounded to that dtype before it is normalised.
  std::optional<TensorView> sum{};
  /// For backward: contiguous, of `wide_dtype`, and shaped as `row_norm_statistics_sizes` says.
  std::optional<TensorView> statistics{};
};

struct RowNormBackwardArgs {
  ConstTensorView grad_output{};
  /// The forward call's. If that wrote a `sum`, pass it as the input, and no `input_bias`.
  ConstTensorView input{};
  std::optional<ConstTensorView> weight{}, bias{}, input_bias{}, scale{}, shift{};
  ConstTensorView statistics{};
  /// The gradient from the sum's other uses.
  std::optional<ConstTensorView> grad_sum{};
  /// Only those that are present are computed. The first two get the same values, each in its
  /// dtype.
  std::optional<TensorView> grad_input{}, grad_add{};
  std::optional<TensorView> grad_weight{}, grad_bias{}, grad_input_bias{};
  std::optional<TensorView> grad_scale{}, grad_shift{};
};

/// (2, rows) for layer norm and (1, rows) for RMS norm: the inverse deviations, then the means.
RIDGELINE_API Dims row_norm_statistics_sizes(const Dims& input_sizes,
                                             const RowNormOptions& options);

RIDGELINE_API std::size_t row_norm_forward_workspace(const RowNormForwardArgs& args,
                                                     const RowNormOptions& options);
RIDGELINE_API void row_norm_forward(const RowNormForwardArgs& args, const RowNormOptions& options,
                                    const Context& context);

RIDGELINE_API std::size_t row_norm_backward_workspace(const RowNormBackwardArgs& args,
                                                      const RowNormOptions& options);
RIDGELINE_API void row_norm_backward(const RowNormBackwardArgs& args, const RowNormOptions& options,
                                     const Context& context);

}  // namespace ridgeline
