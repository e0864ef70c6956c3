#include "norm.h"

#include <string>

namespace ridgeline::pytorch {
namespace {

// The mean, the variance and any count share a tensor, since each one costs host time.
template <class Args>
int64_t saved_fields(const Args& args, const NormOptions& options, const Exchange* exchange) {
  // Another rank may have a mask, even if this one has none.
  return (args.valid && options.use_input_stats) || exchange != nullptr ? 3 : 2;
}

template <class Args, class Void>
void bind_statistics(Args& args, int64_t fields, const BasicTensorView<Void>& all) {
  if (all.sizes.size() != 3 || all.sizes[0] != fields) {
    throw std::invalid_argument("norm: statistics must have the shape (" + std::to_string(fields) +
                                ", samples, groups)");
  }
  const auto field = [&](int index) -> BasicTensorView<Void> {
    return {advance(all, index * all.strides[0]),
            all.dtype,
            {all.sizes[1], all.sizes[2]},
            {all.strides[1], all.strides[2]},
            all.device};
  };
  args.mean = field(0);
  args.variance = field(1);
  if (fields > 2) args.count = field(2);
}

template <class Args>
Args with_operands(const Viewer& view, const Operands& operands, const MaybeRef& valid) {
  return {.input = view.read("input", required(operands[kInput])),
          .weight = view.read("weight", operands[kWeight]),
          .bias = view.read("bias", operands[kBias]),
          .residual = view.read("residual", operands[kResidual]),
          .input_bias = view.read("input_bias", operands[kInputBias]),
          .slope = view.read("negative_slope", operands[kSlope]),
          .valid = view.read_flags("mask", valid)};
}

NormForwardArgs forward_args(const Viewer& view, const Operands& operands, const Running& running,
                             const MaybeRef& valid) {
  auto args = with_operands<NormForwardArgs>(view, operands, valid);
  args.running_mean = view.write("running_mean", running[kMean]);
  args.running_var = view.write("running_var", running[kVariance]);
  args.num_batches_tracked = view.write("num_batches_tracked", running[kBatches]);
  return args;
}

template <class Args>
void run_stage(const Args& args, const NormOptions& options, const Exchange& exchange) {
  const CallScope scope(args.input.device, sync_norm_workspace(args, options, exchange));
  sync_norm(args, options, exchange, scope.context());
}

}  // namespace

Normalised forward(const Operands& operands, const Running& running, const NormOptions& options,
                   Keep keep, const MaybeRef& valid, const Exchange* exchange) {
  const Viewer view{norm_name(options.kind)};
  NormForwardArgs args = forward_args(view, operands, running, valid);
  const Device device = args.input.device;

  Normalised results;
  auto& [output, statistics, mask] = results;
  const TensorRef input = required(operands[kInput]);
  args.output =
      view.write("output", keep == Keep::in_place ? input : output.emplace(allocate_like(input)));
  if (keep == Keep::output_and_saved) {
    const NormSavedState state = norm_saved_state(args.input, args.residual.has_value(), options);
    const Dims& sizes = state.statistics_sizes;
    const Dims shape{saved_fields(args, options, exchange), sizes[0], sizes[1]};
    statistics = allocate(shape, state.statistics_dtype, device);
    bind_statistics(args, shape[0], view.write("statistics", *statistics));
    if (state.mask_bytes) mask = allocate({*state.mask_bytes}, DType::uint8, device);
    args.mask = view.write("mask", mask);
  }
  if (exchange != nullptr) {
    run_stage(args, options, *exchange);
  } else {
    norm_forward(args, options, CallScope(device, norm_forward_workspace(args, options)).context());
  }
  return results;
}

Gradients backward(TensorRef grad_output, const Operands& operands, const Saved& saved,
                   const NormOptions& options, std::bitset<kOperands> wanted,
                   const Exchange* exchange) {
  const Viewer view{norm_name(options.kind)};
  auto args = with_operands<NormBackwardArgs>(view, operands, saved.valid);
  args.grad_output = view.read("grad_output", grad_output);
  args.mask = view.read("mask", saved.mask);
  bind_statistics(args, saved_fields(args, options, exchange),
                  view.read("statistics", required(saved.statistics)));
  const Device device = args.input.device;

  Gradients gradients;
  const auto like_input = [&](Operand operand) {
    if (wanted[operand]) gradients[operand] = allocate_like(required(operands[kInput]));
    return view.write("gradient", gradients[operand]);
  };
  const auto like = [&](Operand operand, const std::optional<ConstTensorView>& parameter) {
    if (wanted[operand]) {
      if (!parameter) throw std::invalid_argument("norm: an absent parameter has no gradient");
      gradients[operand] = allocate(parameter->sizes, parameter->dtype, device);
    }
    return view.write("gradient", gradients[operand]);
  };
  args.grad_input = like_input(kInput);
  args.grad_weight = like(kWeight, args.weight);
  args.grad_bias = like(kBias, args.bias);
  args.grad_residual = like_input(kResidual);
  args.grad_input_bias = like(kInputBias, args.input_bias);
  if (wanted[kSlope] && args.input.sizes.size() >= 2) {
    args.grad_slope =
        like(kSlope, ConstTensorView{nullptr, args.mean.dtype, {args.input.sizes[1]}});
  }
  if (exchange != nullptr) {
    run_stage(args, options, *exchange);
  } else {
    norm_backward(args, options,
                  CallScope(device, norm_backward_workspace(args, options)).context());
  }
  return gradients;
}

void check_forward(const Operands& operands, const Running& running, const NormOptions& options,
                   const MaybeRef& valid) {
  const Viewer view{norm_name(options.kind)};
  NormForwardArgs args = forward_args(view, operands, running, valid);
  args.output = view.write("input", required(operands[kInput]));
  args.output.strides.assign(args.output.sizes.size(), 1);
  norm_forward_workspace(args, options);
}

Tensor share_statistics(const Tensor& input, const MaybeTensor& valid) {
  const Viewer view{"sync_norm"};
  const NormForwardArgs args{.input = view.read("input", input),
                             .valid = view.read_flags("mask", valid)};
  const int64_t channels = input.dim() < 2 ? 0 : args.input.sizes[1];
  Tensor share = allocate({1, 3, channels}, wide_dtype(args.input.dtype), args.input.device);
  run_stage(args, {.kind = NormKind::batch}, {SyncStage::share, view.write("shares", share)});
  return share;
}

}  // namespace ridgeline::pytorch
