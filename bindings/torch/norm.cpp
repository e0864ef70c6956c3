// torch.ops.ridgeline.*: the norms. Autograd and shape functions are in Python.
#include "ridgeline/norm.h"

#include <torch/csrc/stable/library.h>

#include <vector>

#include "direct.h"
#include "realign.h"
#include "ridgeline/sync_norm.h"
#include "tensors.h"

namespace ridgeline::pytorch {
namespace {

using Tensors = std::vector<Tensor>;

NormOptions options_of(int64_t kind, int64_t groups, bool use_input_stats, double eps,
                       int64_t activation, double negative_slope) {
  return {.kind = static_cast<NormKind>(kind),
          .num_groups = groups,
          .use_input_stats = use_input_stats,
          .momentum = 0,
          .eps = eps,
          .activation = static_cast<Activation>(activation),
          .negative_slope = negative_slope};
}

// Mean and variance share a tensor, since each one costs host time.
template <class Void>
BasicTensorView<Void> half_of(const BasicTensorView<Void>& pair, int index) {
  if (pair.sizes.size() != 3 || pair.sizes[0] != 2) {
    throw std::invalid_argument("norm: statistics must have the shape (2, samples, groups)");
  }
  return {advance(pair, index * pair.strides[0]),
          pair.dtype,
          {pair.sizes[1], pair.sizes[2]},
          {pair.strides[1], pair.strides[2]},
          pair.device};
}

template <class Args>
void run_stage(const Args& args, const NormOptions& options, const Exchange& exchange) {
  const CallScope scope(args.input.device, sync_norm_workspace(args, options, exchange));
  sync_norm(args, options, exchange, scope.context());
}

// The two ops made of a pass: the whole of it, and a stage of synchronised batch norm.
template <auto pass>
struct OpsOf;

template <class... Args, Tensors (*pass)(const Exchange*, Args...)>
struct OpsOf<pass> {
  static Tensors whole(Args... args) { return pass(nullptr, args...); }

  static Tensors stage(const Tensor& shares, bool finish, Args... args) {
    const Exchange exchange{finish ? SyncStage::finish : SyncStage::share,
                            Viewer{"sync_norm"}.write("shares", shares)};
    return pass(&exchange, args...);
  }
};

// Returns the output and then, if `save`, the statistics and any mask.
Tensors forward(const Exchange* exchange, const Tensor& input, const MaybeTensor& weight,
                const MaybeTensor& bias, const MaybeTensor& residual, const MaybeTensor& input_bias,
                const MaybeTensor& slope, const MaybeTensor& running_mean,
                const MaybeTensor& running_var, const MaybeTensor& num_batches_tracked,
                double momentum, int64_t kind, int64_t groups, bool use_input_stats, double eps,
                int64_t activation, double negative_slope, bool save) {
  NormOptions options = options_of(kind, groups, use_input_stats, eps, activation, negative_slope);
  options.momentum = momentum;
  const Viewer view{norm_name(options.kind)};
  NormForwardArgs args{
      .input = view.read("input", input),
      .weight = view.read("weight", weight),
      .bias = view.read("bias", bias),
      .residual = view.read("residual", residual),
      .input_bias = view.read("input_bias", input_bias),
      .slope = view.read("negative_slope", slope),
      .running_mean = view.write("running_mean", running_mean),
      .running_var = view.write("running_var", running_var),
      .num_batches_tracked = view.write("num_batches_tracked", num_batches_tracked)};
  const Device device = args.input.device;

  Tensors results{allocate_like(input)};
  args.output = view.write("output", results.back());
  if (save) {
    const NormSavedState saved = norm_saved_state(args.input, residual.has_value(), options);
    const Dims& sizes = saved.statistics_sizes;
    results.push_back(allocate({2, sizes[0], sizes[1]}, saved.statistics_dtype, device));
    const TensorView statistics = view.write("statistics", results.back());
    args.mean = half_of(statistics, 0);
    args.variance = half_of(statistics, 1);
    if (saved.mask_bytes) {
      results.push_back(allocate({*saved.mask_bytes}, DType::uint8, device));
      args.mask = view.write("mask", results.back());
    }
  }
  if (exchange != nullptr) {
    run_stage(args, options, *exchange);
  } else {
    norm_forward(args, options, CallScope(device, norm_forward_workspace(args, options)).context());
  }
  return results;
}

Tensor sync_norm_share(const Tensor& input) {
  const Viewer view{"sync_norm"};
  const NormForwardArgs args{.input = view.read("input", input)};
  const int64_t channels = input.dim() < 2 ? 0 : args.input.sizes[1];
  Tensor share = allocate({1, 3, channels}, wide_dtype(args.input.dtype), args.input.device);
  run_stage(args, {.kind = NormKind::batch}, {SyncStage::share, view.write("shares", share)});
  return share;
}

// With no momentum and no counter, nothing is written to the arguments.
Tensors norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
             const MaybeTensor& residual, const MaybeTensor& input_bias, const MaybeTensor& slope,
             const MaybeTensor& running_mean, const MaybeTensor& running_var, int64_t kind,
             int64_t groups, bool use_input_stats, double eps, int64_t activation,
             double negative_slope, bool save) {
  return forward(nullptr, input, weight, bias, residual, input_bias, slope, running_mean,
                 running_var, std::nullopt, 0, kind, groups, use_input_stats, eps, activation,
                 negative_slope, save);
}

// Only raises the errors that `norm` would, for callers that go on to compute with plain ops.
void check_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                const MaybeTensor& residual, const MaybeTensor& input_bias,
                const MaybeTensor& slope, const MaybeTensor& running_mean,
                const MaybeTensor& running_var, int64_t kind, int64_t groups, bool use_input_stats,
                double eps, int64_t activation, double negative_slope) {
  const NormOptions options =
      options_of(kind, groups, use_input_stats, eps, activation, negative_slope);
  const Viewer view{norm_name(options.kind)};
  NormForwardArgs args{.input = view.read("input", input),
                       .output = view.write("input", input),
                       .weight = view.read("weight", weight),
                       .bias = view.read("bias", bias),
                       .residual = view.read("residual", residual),
                       .input_bias = view.read("input_bias", input_bias),
                       .slope = view.read("negative_slope", slope),
                       .running_mean = view.write("running_mean", running_mean),
                       .running_var = view.write("running_var", running_var)};
  args.output.strides.assign(args.output.sizes.size(), 1);
  norm_forward_workspace(args, options);
}

// `wanted` has a bit for each operand from the input to the slope. Returns their gradients in
// order, the slope's by channel and in the statistics' dtype.
Tensors backward(const Exchange* exchange, const Tensor& grad_output, const Tensor& input,
                 const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& residual,
                 const MaybeTensor& input_bias, const MaybeTensor& slope, const Tensor& statistics,
                 const MaybeTensor& mask, int64_t kind, int64_t groups, bool use_input_stats,
                 double eps, int64_t activation, double negative_slope, int64_t wanted) {
  const NormOptions options =
      options_of(kind, groups, use_input_stats, eps, activation, negative_slope);
  const Viewer view{norm_name(options.kind)};
  const ConstTensorView pair = view.read("statistics", statistics);
  NormBackwardArgs args{.grad_output = view.read("grad_output", grad_output),
                        .input = view.read("input", input),
                        .weight = view.read("weight", weight),
                        .bias = view.read("bias", bias),
                        .residual = view.read("residual", residual),
                        .mask = view.read("mask", mask),
                        .input_bias = view.read("input_bias", input_bias),
                        .slope = view.read("negative_slope", slope),
                        .mean = half_of(pair, 0),
                        .variance = half_of(pair, 1)};
  const Device device = args.input.device;

  Tensors results;
  const auto keep = [&](const Tensor& tensor) {
    return view.write("gradient", results.emplace_back(tensor));
  };
  const auto keep_like = [&](const std::optional<ConstTensorView>& parameter) {
    if (!parameter) throw std::invalid_argument("norm: an absent parameter has no gradient");
    return keep(allocate(parameter->sizes, parameter->dtype, device));
  };
  if ((wanted & 1) != 0) args.grad_input = keep(allocate_like(input));
  if ((wanted & 2) != 0) args.grad_weight = keep_like(args.weight);
  if ((wanted & 4) != 0) args.grad_bias = keep_like(args.bias);
  if ((wanted & 8) != 0) args.grad_residual = keep(allocate_like(input));
  if ((wanted & 16) != 0) args.grad_input_bias = keep_like(args.input_bias);
  if ((wanted & 32) != 0 && args.input.sizes.size() >= 2) {
    args.grad_slope = keep(allocate({args.input.sizes[1]}, pair.dtype, device));
  }
  if (exchange != nullptr) {
    run_stage(args, options, *exchange);
  } else {
    norm_backward(args, options,
                  CallScope(device, norm_backward_workspace(args, options)).context());
  }
  return results;
}

void implement_all(torch::stable::detail::StableLibrary& library) {
  implement<norm>(library, "norm");
  implement<OpsOf<forward>::whole, 6, 7, 8>(library, "norm_tracking");
  implement<check_norm>(library, "check_norm");
  implement<OpsOf<backward>::whole>(library, "norm_grad");
  implement<sync_norm_share>(library, "sync_norm_share");
  implement<OpsOf<forward>::stage, 8, 9, 10>(library, "sync_norm_finish");
  implement<OpsOf<backward>::stage>(library, "sync_norm_grad");
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ridgeline, library) {
  const std::string operands =
      "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? input_bias, "
      "Tensor? slope, ";
  const std::string running = "Tensor? running_mean, Tensor? running_var, ";
  const std::string options =
      "int kind, int groups, bool use_input_stats, float eps, int activation, float negative_slope";
  const std::string tracking = operands + "Tensor(a!)? running_mean, Tensor(b!)? running_var, " +
                               "Tensor(c!)? num_batches_tracked, float momentum, " + options +
                               ", bool save) -> Tensor[]";
  const std::string grad = "Tensor grad_output, " + operands + "Tensor statistics, Tensor? mask, " +
                           options + ", int wanted) -> Tensor[]";
  for (const std::string& schema : {
           "norm(" + operands + running + options + ", bool save) -> Tensor[]",
           "norm_tracking(" + tracking,
           "check_norm(" + operands + running + options + ") -> ()",
           "norm_grad(" + grad,
           std::string("sync_norm_share(Tensor input) -> Tensor"),
           "sync_norm_finish(Tensor shares, bool finish, " + tracking,
           "sync_norm_grad(Tensor(a!) shares, bool finish, " + grad,
       }) {
    library.def(schema.c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(ridgeline, CPU, library) { implement_all(library); }
STABLE_TORCH_LIBRARY_IMPL(ridgeline, CUDA, library) { implement_all(library); }

}  // namespace ridgeline::pytorch

// NOLINTNEXTLINE(readability-identifier-naming)
PyMODINIT_FUNC PyInit_direct() try {
  using namespace ridgeline::pytorch;
  using ridgeline::python::function;
  static PyMethodDef functions[] = {
      function<Direct<OpsOf<forward>::whole>::in_place_of>("norm_tracking"),
      function<Direct<OpsOf<backward>::whole>::in_place_of>("norm_grad"),
      {}};
  static PyModuleDef module{PyModuleDef_HEAD_INIT, "direct", nullptr, -1, functions};
  prepare_direct_calls();
  return PyModule_Create(&module);
} catch (const ridgeline::python::Raised&) {
  return nullptr;
}
