#include "norm/validate.h"

#include <algorithm>
#include <cmath>

#include "core/activation.h"

namespace ridgeline::norm {
namespace {

void check_options(const Checker& check, const NormOptions& options, int64_t channels) {
  check.require(options.kind <= NormKind::group, "kind is unknown, got ",
                static_cast<int>(options.kind));
  check.require(options.activation <= Activation::prelu, "activation is unknown, got ",
                static_cast<int>(options.activation));
  check.require(options.eps >= 0, "eps must not be negative, got ", options.eps);
  check.require(std::isfinite(options.momentum), "momentum must be finite, got ", options.momentum);
  check.require(std::isfinite(options.negative_slope), "negative_slope must be finite, got ",
                options.negative_slope);
  if (options.kind == NormKind::group) {
    check.require(options.num_groups > 0 && channels % options.num_groups == 0,
                  "num_groups must be a positive divisor of the input's ", channels,
                  " channels, got ", options.num_groups);
    check.require(options.use_input_stats, "use_input_stats must be true, got false");
  }
}

// Checks the tensors that come with one input.
struct Companions {
  const Checker& check;
  const ConstTensorView& input;
  const Problem& problem;
  const NormOptions& options;

  template <class View>
  void like_input(const char* name, const View& view) const {
    check.tensor(name, view, input.sizes, input.dtype);
  }

  template <class View>
  void per_channel(const char* name, const View& view, bool may_be_per_sample) const {
    check.view(name, view);
    const Dims shared{problem.channels};
    if (may_be_per_sample && view.sizes != shared) {
      const Dims per_sample{problem.samples, problem.channels};
      check.require(view.sizes == per_sample, name, " must have the shape ", shared, " or ",
                    per_sample, ", got ", view.sizes);
    } else {
      check.require(view.sizes == shared, name, " must have the shape ", shared, ", got ",
                    view.sizes);
    }
    parameter_dtype(name, view);
  }

  template <class View>
  void parameter_dtype(const char* name, const View& view) const {
    check.require(view.dtype == input.dtype || view.dtype == DType::float32, name,
                  " must be float32 or match the input, which is ", input.dtype, ", got ",
                  view.dtype);
  }

  template <class View>
  void parameter(const char* name, const std::optional<View>& view) const {
    if (view) per_channel(name, *view, options.kind != NormKind::batch);
  }

  void slope(const std::optional<ConstTensorView>& view) const {
    check.require(view.has_value() == (options.activation == Activation::prelu),
                  "slope must be given for the activation prelu, and for no other");
    if (!view) return;
    check.view("slope", *view);
    const Dims each{problem.channels};
    check.require(view->sizes.empty() || view->sizes == Dims{1} || view->sizes == each,
                  "slope must have one value or the shape ", each, ", got ", view->sizes);
    parameter_dtype("slope", *view);
  }

  template <class Args>
  void parameters(const Args& args) const {
    parameter("weight", args.weight);
    parameter("bias", args.bias);
    parameter("input_bias", args.input_bias);
    slope(args.slope);
  }

  void gradient(const char* name, const std::optional<TensorView>& view,
                const std::optional<ConstTensorView>& of) const {
    if (view && of) return check.tensor(name, *view, of->sizes, of->dtype);
    parameter(name, view);
  }

  template <class View>
  void statistic(const char* name, const View& view) const {
    check.tensor(name, view, {problem.samples, problem.groups}, wide_dtype(input.dtype));
  }

  template <class Args>
  void padding(const Args& args, bool saves) const {
    if (args.valid) validate_mask(check, *args.valid, input.sizes);
    const bool counts = saves && options.use_input_stats;
    check.require(!args.count || counts, "count needs mean and variance, taken from the input");
    check.require(args.count || !counts || !args.valid, "count must be given with valid");
    if (args.count) statistic("count", *args.count);
  }

  template <class View>
  void mask(const View& view) const {
    check.require(is_gate(options.activation), "mask needs the activation relu or leaky_relu");
    check.tensor("mask", view, {mask_bytes(problem.size(), input.dtype)}, DType::uint8);
    check.require(problem.size() == 0 || (view.strides[0] == 1 && is_aligned(view.data, 4)),
                  "mask must be contiguous and aligned to 4 bytes");
  }
};

void check_running_statistics(const Companions& with, const NormForwardArgs& args) {
  const Checker& check = with.check;
  if (args.running_mean && args.running_var) {
    check.require(with.options.kind != NormKind::group, "running_mean must be absent");
    with.per_channel("running_mean", *args.running_mean, false);
    with.per_channel("running_var", *args.running_var, false);
  } else {
    check.require(!args.running_mean && !args.running_var,
                  "running_mean and running_var must be given together, got only ",
                  args.running_mean ? "running_mean" : "running_var");
    check.require(with.options.use_input_stats,
                  "running_mean and running_var must be given in evaluation, got neither");
  }
  if (args.num_batches_tracked) {
    const Dims one(args.num_batches_tracked->sizes.size(), 1);
    check.tensor("num_batches_tracked", *args.num_batches_tracked, one, DType::int64);
  }
}

}  // namespace

const char* op_name(NormKind kind, bool backward) {
  if (!backward) return norm_name(kind);
  if (kind == NormKind::instance) return "instance_norm_backward";
  return kind == NormKind::batch ? "batch_norm_backward" : "group_norm_backward";
}

void validate_mask(const Checker& check, const ConstTensorView& valid, const Dims& input_sizes) {
  check.view("mask", valid);
  check.require(valid.dtype == DType::uint8, "valid must be uint8, got ", valid.dtype);
  Dims whole = input_sizes;
  whole[1] = 1;
  const auto fits = [](int64_t size, int64_t full) { return size == 1 || size == full; };
  check.require(valid.sizes.size() <= whole.size() &&
                    std::equal(valid.sizes.rbegin(), valid.sizes.rend(), whole.rbegin(), fits),
                "mask must have the shape ", whole, " or broadcast to it, got ", valid.sizes);
}

Description validate(const Checker& check, const ConstTensorView& input, const NormOptions& options,
                     Batch batch) {
  check.view("input", input);
  check.require(is_floating(input.dtype),
                "input must be float16, bfloat16, float32 or float64, got ", input.dtype);
  check.require(input.sizes.size() >= 2, "input must have the shape (N, C, ...), got ",
                input.sizes);
  check_options(check, options, input.sizes[1]);
  Description description = describe(input, options);
  const Problem& problem = description.problem;
  const bool needs_spread = options.use_input_stats && options.kind != NormKind::group;
  if (needs_spread && batch == Batch::whole && problem.size() > 0) {
    check.require(problem.values_per_statistic() > 1, "input must have more than 1 ",
                  options.kind == NormKind::batch ? "value per channel" : "spatial element",
                  " when training, got the shape ", input.sizes);
  }
  return description;
}

Description validate(const Checker& check, const NormForwardArgs& args, const NormOptions& options,
                     Batch batch) {
  Description description = validate(check, args.input, options, batch);
  const Companions with{check, args.input, description.problem, options};
  with.like_input("output", args.output);
  with.parameters(args);
  if (args.residual) with.like_input("residual", *args.residual);
  check_running_statistics(with, args);
  check.require(args.mean.has_value() == args.variance.has_value(),
                "mean and variance must be given together");
  if (args.mean) with.statistic("mean", *args.mean);
  if (args.variance) with.statistic("variance", *args.variance);
  if (args.mask) with.mask(*args.mask);
  check.require(!args.mask || args.residual, "mask needs a residual");
  with.padding(args, args.mean.has_value());
  return description;
}

Description validate(const Checker& check, const NormBackwardArgs& args, const NormOptions& options,
                     Batch batch) {
  Description description = validate(check, args.input, options, batch);
  const Companions with{check, args.input, description.problem, options};
  with.like_input("grad_output", args.grad_output);
  with.parameters(args);
  with.statistic("mean", args.mean);
  with.statistic("variance", args.variance);
  with.padding(args, true);
  if (args.residual) with.like_input("residual", *args.residual);
  if (args.mask) with.mask(*args.mask);
  if (args.grad_input) with.like_input("grad_input", *args.grad_input);
  with.gradient("grad_weight", args.grad_weight, args.weight);
  with.gradient("grad_bias", args.grad_bias, args.bias);
  with.gradient("grad_input_bias", args.grad_input_bias, args.input_bias);
  if (args.grad_slope) with.per_channel("grad_slope", *args.grad_slope, false);
  check.require(!args.grad_slope || args.slope, "grad_slope needs a slope");
  if (args.grad_residual) with.like_input("grad_residual", *args.grad_residual);
  if (is_gate(options.activation)) {
    check.require(args.mask || !(args.residual || args.grad_residual),
                  "mask must be given where a residual precedes relu or leaky_relu");
  } else if (options.activation != Activation::none) {
    check.require(args.residual || !args.grad_residual, "residual must be given for grad_residual");
  }
  return description;
}

}  // namespace ridgeline::norm
