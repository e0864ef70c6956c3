#include "row_norm/validate.h"

namespace ridgeline::row_norm {
namespace {

// Checks the options, the operands of both passes, and then the tensors that come with them.
class Operands {
 public:
  template <class Args>
  Operands(const Checker& check, const Args& args, const RowNormOptions& options)
      : check_(check), input_(args.input), kind_(options.kind) {
    check.view("input", input_);
    check.require(is_floating(input_.dtype),
                  "input must be float16, bfloat16, float32 or float64, got ", input_.dtype);
    span_ = row_span(check, input_.sizes, options);
    check.require(options.eps >= 0, "eps must not be negative, got ", options.eps);
    check.require(options.min_deviation >= 0, "min_deviation must not be negative, got ",
                  options.min_deviation);
    check.require(options.activation < Activation::prelu, "activation must not be prelu");

    row_.assign(input_.sizes.begin() + span_.first, input_.sizes.begin() + span_.end);
    like_row("weight", args.weight);
    like_row("bias", args.bias);
    like_row("input_bias", args.input_bias);
    if (args.scale) modulation("scale", *args.scale);
    if (args.shift) modulation("shift", *args.shift);
    if (args.scale && args.shift) shaped("shift", *args.shift, args.scale->sizes);
  }

  AxisRange span() const { return span_; }

  template <class View>
  void shaped(const char* name, const View& view, const Dims& sizes) const {
    check_.tensor(name, view, sizes, view.dtype);
    check_.mixable(name, view.dtype, input_.dtype);
  }

  template <class View>
  void like_input(const char* name, const std::optional<View>& view) const {
    if (view) shaped(name, *view, input_.sizes);
  }

  template <class View>
  void like_row(const char* name, const std::optional<View>& view) const {
    if (view) shaped(name, *view, row_);
  }

  template <class View>
  void statistics(const View& view) const {
    const Dims sizes = statistics_sizes(input_.sizes, span_, kind_);
    check_.tensor("statistics", view, sizes, wide_dtype(input_.dtype));
    check_.require(sizes[1] == 0 || same_layout(sizes, view.strides, contiguous_strides(sizes)),
                   "statistics must be contiguous, got the strides ", view.strides);
  }

 private:
  void modulation(const char* name, const ConstTensorView& view) const {
    shaped(name, view, view.sizes);
    bool fits = view.sizes.size() == input_.sizes.size();
    for (int axis = 0; fits && axis < std::ssize(view.sizes); ++axis) {
      fits = view.sizes[axis] == input_.sizes[axis] ||
             (view.sizes[axis] == 1 && !span_.contains(axis));
    }
    check_.require(fits, name, " must have the input's shape ", input_.sizes,
                   ", or 1 on axes that are not normalised, got ", view.sizes);
  }

  const Checker& check_;
  const ConstTensorView& input_;
  RowNormKind kind_;
  AxisRange span_{};
  Dims row_;
};

}  // namespace

AxisRange row_span(const Checker& check, const Dims& sizes, const RowNormOptions& options) {
  const int64_t rank = std::ssize(sizes), count = options.axis_count;
  const int64_t first = options.first_axis + (options.first_axis < 0 ? rank : 0);
  check.require(first >= 0 && count >= 1 && count <= rank - first,
                "the normalised axes must be among those of the input, whose shape is ", sizes,
                ", got ", count, " from axis ", options.first_axis);
  return {static_cast<int>(first), static_cast<int>(first + count)};
}

Dims statistics_sizes(const Dims& sizes, AxisRange span, RowNormKind kind) {
  int64_t rows = 1;
  for (int axis = 0; axis < std::ssize(sizes); ++axis) {
    if (!span.contains(axis)) rows *= sizes[axis];
  }
  return {kind == RowNormKind::layer ? 2 : 1, rows};
}

DType sum_dtype(const RowNormForwardArgs& args) {
  return args.add && args.add->dtype != args.input.dtype ? DType::float32 : args.input.dtype;
}

AxisRange validate(const Checker& check, const RowNormForwardArgs& args,
                   const RowNormOptions& options) {
  const Operands operands(check, args, options);
  operands.like_input("add", args.add);
  operands.shaped("output", args.output, args.input.sizes);
  if (args.sum) check.tensor("sum", *args.sum, args.input.sizes, sum_dtype(args));
  if (args.statistics) operands.statistics(*args.statistics);
  return operands.span();
}

AxisRange validate(const Checker& check, const RowNormBackwardArgs& args,
                   const RowNormOptions& options) {
  const Operands operands(check, args, options);
  operands.shaped("grad_output", args.grad_output, args.input.sizes);
  operands.statistics(args.statistics);
  operands.like_input("grad_sum", args.grad_sum);
  operands.like_input("grad_input", args.grad_input);
  operands.like_input("grad_add", args.grad_add);
  operands.like_row("grad_weight", args.grad_weight);
  operands.like_row("grad_bias", args.grad_bias);
  operands.like_row("grad_input_bias", args.grad_input_bias);
  const auto like = [&](const char* name, const auto& gradient, const auto& operand) {
    if (!gradient) return;
    check.require(operand.has_value(), name, " needs its operand, which is absent");
    if (operand) operands.shaped(name, *gradient, operand->sizes);
  };
  like("grad_scale", args.grad_scale, args.scale);
  like("grad_shift", args.grad_shift, args.shift);
  return operands.span();
}

}  // namespace ridgeline::row_norm
