// torch.ops.ridgeline.frozen_norm*. Autograd is in Python.
#include "frozen_norm.h"

#include "stack.h"

namespace ridgeline::pytorch::frozen {
namespace {

constexpr Viewer kViewer{"frozen_norm"};

template <class Args>
void run_pass(const Args& args, const FrozenNormOptions& options) {
  const CallScope scope(args.coefficients.device, frozen_norm_workspace(args, options));
  frozen_norm(args, options, scope.context());
}

FrozenNormOptions take_options(Stack& stack, double eps) {
  return {eps, static_cast<Activation>(stack.take<std::int64_t>()), stack.take<double>()};
}

void forward_op(StableIValue* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  Stack stack(values);
  std::array<MaybeRef, kOperands> operands{stack.take_tensor(), stack.take_optional()};
  for (int i = kVarying; i < kOperands; ++i) operands[i] = stack.take_tensor();
  const FrozenNormOptions options = take_options(stack, stack.take<double>());
  const DType out_dtype = floating_dtype(kViewer.op, stack.take<std::int64_t>());
  stack.give(forward(operands, options, out_dtype, stack.take<bool>()));
}

void backward_op(StableIValue* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  Stack stack(values);
  const TensorRef grad_output = stack.take_tensor(), coefficients = stack.take_tensor();
  const MaybeRef mask = stack.take_optional();
  const auto strides = stack.take<Dims>();
  const FrozenNormOptions options = take_options(stack, 0);
  std::array<std::optional<DType>, kVarying> dtypes;
  for (auto& dtype : dtypes) {
    if (const auto code = stack.take<std::optional<std::int64_t>>())
      dtype = floating_dtype(kViewer.op, *code);
  }
  stack.give(backward(grad_output, coefficients, mask, strides, options, dtypes));
}

void implement_frozen_ops(torch::stable::detail::StableLibrary& library) {
  library.impl("frozen_norm", forward_op);
  library.impl("frozen_norm_grad", backward_op);
}

}  // namespace

std::array<MaybeTensor, 3> forward(const std::array<MaybeRef, kOperands>& operands,
                                   const FrozenNormOptions& options, DType out_dtype, bool save) {
  const auto read = [&](const char* name, Operand operand) {
    return kViewer.read(name, required(operands[operand]));
  };
  FrozenNormForwardArgs args{
      read("input", kInput),       read("weight", kWeight),
      read("bias", kBias),         read("mean", kMean),
      read("variance", kVariance), kViewer.read("residual", operands[kResidual])};
  const TensorRef input = required(operands[kInput]);
  const Device device = args.input.device;
  std::array<MaybeTensor, 3> results;
  auto& [output, coefficients, mask] = results;
  args.output = kViewer.write("output", output.emplace(allocate_like(input, out_dtype, device)));
  args.coefficients = kViewer.write(
      "coefficients", coefficients.emplace(allocate({2, required(operands[kWeight]).numel()},
                                                    wide_dtype(args.input.dtype), device)));
  if (save && options.activation != Activation::none) {
    mask = allocate({frozen_norm_mask_bytes(input.numel())}, DType::uint8, device);
  }
  args.mask = kViewer.write("mask", mask);
  run_pass(args, options);
  return results;
}

std::array<MaybeTensor, kVarying> backward(
    TensorRef grad_output, TensorRef coefficients, const MaybeRef& mask, const Dims& output_strides,
    const FrozenNormOptions& options, const std::array<std::optional<DType>, kVarying>& dtypes) {
  FrozenNormBackwardArgs args{kViewer.read("grad_output", grad_output),
                              kViewer.read("coefficients", coefficients),
                              kViewer.read("mask", mask), output_strides};
  if (output_strides.size() != args.grad_output.sizes.size()) {
    throw std::invalid_argument("frozen_norm: output_strides must have one for each axis");
  }
  std::array<MaybeTensor, kVarying> gradients;
  const auto gradient = [&](Operand operand) {
    if (const std::optional<DType> dtype = dtypes[operand]) {
      gradients[operand] =
          allocate(args.grad_output.sizes, output_strides, *dtype, args.grad_output.device);
    }
    return kViewer.write("gradient", gradients[operand]);
  };
  args.grad_input = gradient(kInput);
  args.grad_residual = gradient(kResidual);
  run_pass(args, options);
  return gradients;
}

STABLE_TORCH_LIBRARY_FRAGMENT(ridgeline, library) {
  library.def(
      "frozen_norm(Tensor input, Tensor? residual, Tensor weight, Tensor bias, Tensor mean, "
      "Tensor variance, float eps, int activation, float negative_slope, int out_dtype, "
      "bool save) -> Tensor[]");
  library.def(
      "frozen_norm_grad(Tensor grad_output, Tensor coefficients, Tensor? mask, "
      "int[] output_strides, int activation, float negative_slope, int? input_dtype, "
      "int? residual_dtype) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(ridgeline, CPU, library) { implement_frozen_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(ridgeline, CUDA, library) { implement_frozen_ops(library); }

}  // namespace ridgeline::pytorch::frozen
