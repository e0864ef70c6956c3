// A weight as a batch norm that scales by length: its axis is the channels, and all other axes are
// reduced. Large weights, odd strides and the CPU are served by the norms' kernels this way.
#pragma once

#include "norm/prepared.h"
#include "weight_norm/validate.h"

namespace ridgeline::weight_norm {

/// (1, slices, the other axes...)
template <class Void>
BasicTensorView<Void> axis_first(BasicTensorView<Void> view, int axis) {
  const auto arrange = [&](Dims& dims) {
    if (axis == kWhole) {
      dims.insert(dims.begin(), 1);
    } else {
      std::rotate(dims.begin(), dims.begin() + axis, dims.begin() + axis + 1);
    }
    dims.insert(dims.begin(), 1);
  };
  arrange(view.sizes);
  arrange(view.strides);
  return view;
}

/// The distance between neighbours in g, or in a tensor shaped as g may be.
template <class Void>
int64_t slice_stride(const BasicTensorView<Void>& view, int axis) {
  return axis == kWhole ? 0 : view.strides[view.sizes.size() == 1 ? 0 : axis];
}

template <class Void>
BasicTensorView<Void> as_vector(const BasicTensorView<Void>& view, int axis) {
  return {
      view.data, view.dtype, {element_count(view.sizes)}, {slice_stride(view, axis)}, view.device};
}

inline NormForwardArgs as_norm(const WeightNormForwardArgs& args, int axis) {
  NormForwardArgs result{.input = axis_first(args.v, axis),
                         .output = axis_first(args.output, axis),
                         .weight = as_vector(args.g, axis)};
  if (args.norms) result.variance = as_vector(*args.norms, axis);
  return result;
}

inline NormBackwardArgs as_norm(const WeightNormBackwardArgs& args, int axis) {
  NormBackwardArgs result{.grad_output = axis_first(args.grad_output, axis),
                          .input = axis_first(args.v, axis),
                          .weight = as_vector(args.g, axis),
                          .variance = as_vector(args.norms, axis)};
  if (args.grad_v) result.grad_input = axis_first(*args.grad_v, axis);
  if (args.grad_g) result.grad_weight = as_vector(*args.grad_g, axis);
  return result;
}

template <class Args>
class AsNorm {
 public:
  AsNorm(const Checker& check, const Args& args, int axis, double eps)
      : args_(as_norm(args, axis)),
        options_{.kind = NormKind::batch, .eps = eps},
        prepared_(check, norm::describe(args_.input, options_), args_, options_,
                  norm::Scaling::length) {}

  // `prepared_` points at the other members.
  AsNorm(const AsNorm&) = delete;
  AsNorm& operator=(const AsNorm&) = delete;

  const auto* operator->() const { return &prepared_; }

 private:
  using NormArgs = decltype(as_norm(std::declval<Args>(), 0));

  NormArgs args_;
  NormOptions options_;
  norm::Prepared<NormArgs> prepared_;
};

}  // namespace ridgeline::weight_norm
