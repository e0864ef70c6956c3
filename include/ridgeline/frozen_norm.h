// Batch norm whose parameters and statistics are all constants, as in a detector's backbone:
//
//   output = activation((input - mean) / sqrt(variance + eps) * weight + bias + residual)
//
// Unlike `norm_forward` with running statistics, it mixes dtypes, and backward needs no input.
// Tensors are shaped (N, C, ...). Either all are float64, or each is any of float16, bfloat16 and
// float32. Errors are as in norm.h.
#pragma once

#include <cstddef>
#include <optional>

#include "ridgeline/activation.h"
#include "ridgeline/context.h"
#include "ridgeline/export.h"
#include "ridgeline/tensor.h"

namespace ridgeline {

struct FrozenNormOptions {
  double eps = 1e-5;
  /// `none`, `relu` or `leaky_relu`.
  Activation activation = Activation::none;
  double negative_slope = 0.01;
};

struct FrozenNormForwardArgs {
  ConstTensorView input{};
  /// (C).
  ConstTensorView weight{}, bias{}, mean{}, variance{};
  std::optional<ConstTensorView> residual{};
  TensorView output{};
  /// Contiguous, (2, C) and of `wide_dtype`: each channel's gain and offset.
  TensorView coefficients{};
  /// For backward through an activation: `frozen_norm_mask_bytes` of uint8.
  std::optional<TensorView> mask{};
};

struct FrozenNormBackwardArgs {
  ConstTensorView grad_output{};
  ConstTensorView coefficients{};
  std::optional<ConstTensorView> mask{};
  /// The strides of the forward call's output, whose order the mask follows.
  Dims output_strides{};
  std::optional<TensorView> grad_input{}, grad_residual{};
};

/// A byte has the signs of four elements.
constexpr std::int64_t frozen_norm_mask_bytes(std::int64_t elements) { return (elements + 3) / 4; }

RIDGELINE_API std::size_t frozen_norm_workspace(const FrozenNormForwardArgs& args,
                                                const FrozenNormOptions& options);
RIDGELINE_API void frozen_norm(const FrozenNormForwardArgs& args, const FrozenNormOptions& options,
                               const Context& context);

RIDGELINE_API std::size_t frozen_norm_workspace(const FrozenNormBackwardArgs& args,
                                                const FrozenNormOptions& options);
RIDGELINE_API void frozen_norm(const FrozenNormBackwardArgs& args, const FrozenNormOptions& options,
                               const Context& context);

}  // namespace ridgeline
