// torch.ops.ridgeline.frozen_norm*. Autograd is in Python.
#include "ridgeline/frozen_norm.h"

#include "realign.h"

namespace ridgeline::pytorch::frozen {
namespace {

constexpr Viewer kViewer{"frozen_norm"};

template <class Args>
void run_pass(const Args& args, const FrozenNormOptions& options) {
  const CallScope scope(args.coefficients.device, frozen_norm_workspace(args, options));
  frozen_norm(args, options, scope.context());
}

// The output, the coefficients, and a mask if backward needs one.
std::vector<Tensor> forward(const Tensor& input, const MaybeTensor& residual, const Tensor& weight,
                            const Tensor& bias, const Tensor& mean, const Tensor& variance,
                            double eps, std::int64_t activation, double negative_slope,
                            std::int64_t out_dtype, bool save) {
  FrozenNormForwardArgs args{
      kViewer.read("input", input),       kViewer.read("weight", weight),
      kViewer.read("bias", bias),         kViewer.read("mean", mean),
      kViewer.read("variance", variance), kViewer.read("residual", residual)};
  const Device device = args.input.device;
  std::vector results{allocate_like(input, floating_dtype(kViewer.op, out_dtype), device),
                      allocate({2, weight.numel()}, wide_dtype(args.input.dtype), device)};
  args.output = kViewer.write("output", results[0]);
  args.coefficients = kViewer.write("coefficients", results[1]);
  const FrozenNormOptions options{eps, static_cast<Activation>(activation), negative_slope};
  if (save && options.activation != Activation::none) {
    results.push_back(allocate({frozen_norm_mask_bytes(input.numel())}, DType::uint8, device));
    args.mask = kViewer.write("mask", results.back());
  }
  run_pass(args, options);
  return results;
}

// The gradients of the input and of the residual, for those that are given a dtype.
std::vector<Tensor> backward(const Tensor& grad_output, const Tensor& coefficients,
                             const MaybeTensor& mask, const Dims& output_strides,
                             std::int64_t activation, double negative_slope,
                             std::optional<std::int64_t> input_dtype,
                             std::optional<std::int64_t> residual_dtype) {
  FrozenNormBackwardArgs args{kViewer.read("grad_output", grad_output),
                              kViewer.read("coefficients", coefficients),
                              kViewer.read("mask", mask), output_strides};
  if (output_strides.size() != args.grad_output.sizes.size()) {
    throw std::invalid_argument("frozen_norm: output_strides must have one for each axis");
  }
  std::vector<Tensor> results;
  const auto gradient = [&](std::optional<std::int64_t> dtype) -> std::optional<TensorView> {
    if (!dtype) return {};
    results.push_back(allocate(args.grad_output.sizes, output_strides,
                               floating_dtype(kViewer.op, *dtype), args.grad_output.device));
    return kViewer.write("gradient", results.back());
  };
  args.grad_input = gradient(input_dtype);
  args.grad_residual = gradient(residual_dtype);
  run_pass(args, {0, static_cast<Activation>(activation), negative_slope});
  return results;
}

void implement_frozen_ops(torch::stable::detail::StableLibrary& library) {
  implement<forward>(library, "frozen_norm");
  implement<backward>(library, "frozen_norm_grad");
}

}  // namespace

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
