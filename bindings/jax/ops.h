// The ops, from a call's buffers and attributes to the core's arguments.
#pragma once

#include <utility>

#include "../activations.h"
#include "call.h"
#include "ridgeline/norm.h"
#include "ridgeline/weight_norm.h"

namespace ridgeline::jax {

/// Python shapes every layout as (samples, outer, channels, inner). The core wants channels second.
inline TensorView channels_second(TensorView view) {
  if (view.sizes.size() != 4) throw std::invalid_argument("a norm's input must have four axes");
  std::swap(view.sizes[1], view.sizes[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

inline std::optional<TensorView> channels_second(const std::optional<TensorView>& view) {
  return view ? std::optional(channels_second(*view)) : std::nullopt;
}

/// Instance norm has a group per channel, and batch norm has one sample besides.
inline NormOptions norm_options(const Call& call) {
  return {.kind = NormKind::group,
          .num_groups = call.attribute<std::int64_t>("groups"),
          .eps = call.attribute<double>("eps"),
          .activation = activation_named(call.attribute<std::string_view>("activation")),
          .negative_slope = call.attribute<double>("negative_slope")};
}

inline void norm(const Call& call) {
  const NormForwardArgs args{.input = channels_second(call.get("input")),
                             .output = channels_second(call.get("output")),
                             .weight = call.find("weight"),
                             .bias = call.find("bias"),
                             .residual = channels_second(call.find("residual")),
                             .input_bias = call.find("input_bias"),
                             .slope = call.find("slope"),
                             .mean = call.find("mean"),
                             .variance = call.find("variance"),
                             .mask = call.find("mask")};
  const NormOptions options = norm_options(call);
  norm_forward(args, options, call.context(norm_forward_workspace(args, options)));
}

inline void norm_grad(const Call& call) {
  const NormBackwardArgs args{.grad_output = channels_second(call.get("grad_output")),
                              .input = channels_second(call.get("input")),
                              .weight = call.find("weight"),
                              .bias = call.find("bias"),
                              .residual = channels_second(call.find("residual")),
                              .mask = call.find("mask"),
                              .input_bias = call.find("input_bias"),
                              .slope = call.find("slope"),
                              .mean = call.get("mean"),
                              .variance = call.get("variance"),
                              .grad_input = channels_second(call.find("grad_input")),
                              .grad_weight = call.find("grad_weight"),
                              .grad_bias = call.find("grad_bias"),
                              .grad_residual = channels_second(call.find("grad_residual")),
                              .grad_input_bias = call.find("grad_input_bias"),
                              .grad_slope = call.find("grad_slope")};
  const NormOptions options = norm_options(call);
  norm_backward(args, options, call.context(norm_backward_workspace(args, options)));
}

/// v is (outer, slices, inner).
inline void weight_norm(const Call& call) {
  const WeightNormForwardArgs args[] = {{.v = call.get("v"),
                                         .g = call.get("g"),
                                         .axis = 1,
                                         .output = call.get("output"),
                                         .norms = call.find("norms")}};
  weight_norm_forward(args, {}, call.context(weight_norm_forward_workspace(args, {})));
}

inline void weight_norm_grad(const Call& call) {
  const WeightNormBackwardArgs args[] = {{.grad_output = call.get("grad_output"),
                                          .v = call.get("v"),
                                          .g = call.get("g"),
                                          .axis = 1,
                                          .norms = call.get("norms"),
                                          .grad_v = call.find("grad_v"),
                                          .grad_g = call.find("grad_g")}};
  weight_norm_backward(args, {}, call.context(weight_norm_backward_workspace(args, {})));
}

}  // namespace ridgeline::jax
