// Instance, batch and group norm: activation(norm(input + input_bias) * weight + bias + residual).
//
// Tensors are shaped (N, C, spatial...) and their layout is read from their strides. Results must
// not overlap other arguments, except that `norm_forward`'s output may be its very input. Bad
// arguments throw std::invalid_argument before anything is written; CUDA failures throw
// std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ridgeline/activation.h"
#include "ridgeline/context.h"
#include "ridgeline/export.h"
#include "ridgeline/tensor.h"

namespace ridgeline {

enum class NormKind : std::uint8_t { instance, batch, group };

constexpr const char* norm_name(NormKind kind) {
  if (kind == NormKind::instance) return "instance_norm";
  return kind == NormKind::batch ? "batch_norm" : "group_norm";
}

/// Pass the same options to a forward call and to its backward call.
struct NormOptions {
  NormKind kind = NormKind::instance;
  /// Group norm only.
  std::int64_t num_groups = 1;
  /// False normalises with the running statistics and leaves them as they are.
  bool use_input_stats = true;
  /// The weight of the new value in the running statistics.
  double momentum = 0.1;
  double eps = 1e-5;
  Activation activation = Activation::none;
  double negative_slope = 0.01;
};

struct NormForwardArgs {
  ConstTensorView input{};
  TensorView output{};
  /// (C), or (N, C) for instance and group norm. The input's dtype, or float32.
  std::optional<ConstTensorView> weight{}, bias{};
  std::optional<ConstTensorView> residual{};
  /// Shaped and typed like a weight. The saved and the running mean include it.
  std::optional<ConstTensorView> input_bias{};
  /// For `Activation::prelu`: (C), or one value for all channels. Typed like a weight.
  std::optional<ConstTensorView> slope{};
  /// (C). Both or neither.
  std::optional<TensorView> running_mean{}, running_var{};
  /// One int64, incremented when the running statistics take in a batch.
  std::optional<TensorView> num_batches_tracked{};
  /// For backward, as `norm_saved_state` describes them. Inference leaves them out.
  std::optional<TensorView> mean{}, variance{}, mask{};
  /// uint8, (N, 1, spatial...) or broadcastable to it, and zero where the input is padding.
  /// Statistics leave the padding out, and the output is zero there.
  std::optional<ConstTensorView> valid{};
  /// The number of values in each statistic, shaped and typed like `mean`. Backward needs it after
  /// a call with `valid` that takes the input's statistics.
  std::optional<TensorView> count{};
};

struct NormBackwardArgs {
  ConstTensorView grad_output{};
  /// As in the forward call, strides included.
  ConstTensorView input{};
  std::optional<ConstTensorView> weight{}, bias{};
  /// After a forward call with a residual: the mask if there is one, otherwise the residual.
  std::optional<ConstTensorView> residual{}, mask{};
  std::optional<ConstTensorView> input_bias{}, slope{};
  ConstTensorView mean{}, variance{};
  /// Only those that are present are computed.
  std::optional<TensorView> grad_input{}, grad_weight{}, grad_bias{}, grad_residual{};
  std::optional<TensorView> grad_input_bias{};
  /// (C), also for a slope that all channels share, whose gradient is the sum of these.
  std::optional<TensorView> grad_slope{};
  /// As in the forward call. The gradients of the input and the residual are zero in the padding.
  std::optional<ConstTensorView> valid{}, count{};
};

/// What a forward call writes for its backward call.
struct NormSavedState {
  /// Of `mean` and of the biased `variance`: (N, C), (1, C) or (N, num_groups).
  Dims statistics_sizes;
  DType statistics_dtype;
  /// The length of `mask`, a uint8 vector aligned to 4 bytes, whose bits only this kind of device
  /// can read. Absent if none is needed.
  std::optional<std::int64_t> mask_bytes;
};

RIDGELINE_API NormSavedState norm_saved_state(const ConstTensorView& input, bool has_residual,
                                              const NormOptions& options);

RIDGELINE_API std::size_t norm_forward_workspace(const NormForwardArgs& args,
                                                 const NormOptions& options);
RIDGELINE_API void norm_forward(const NormForwardArgs& args, const NormOptions& options,
                                const Context& context);

RIDGELINE_API std::size_t norm_backward_workspace(const NormBackwardArgs& args,
                                                  const NormOptions& options);
RIDGELINE_API void norm_backward(const NormBackwardArgs& args, const NormOptions& options,
                                 const Context& context);

}  // namespace ridgeline
