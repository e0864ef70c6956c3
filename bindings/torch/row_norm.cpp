// torch.ops.ridgeline.row_norm*. Autograd and shape functions are in Python.
#include "row_norm.h"

#include <algorithm>
#include <string>

#include "stack.h"

namespace ridgeline::pytorch::rows {
namespace {

template <class Args>
Args with_operands(const Viewer& view, const Operands& operands) {
  return {.input = view.read("input", required(operands[kInput])),
          .weight = view.read("weight", operands[kWeight]),
          .bias = view.read("bias", operands[kBias]),
          .input_bias = view.read("input_bias", operands[kInputBias]),
          .scale = view.read("scale", operands[kScale]),
          .shift = view.read("shift", operands[kShift])};
}

// Contiguous, as if the normalised axes were the last.
Dims strides_of_whole_rows(Dims sizes, const RowNormOptions& options) {
  const auto first = options.first_axis + (options.first_axis < 0 ? std::ssize(sizes) : 0);
  std::rotate(sizes.begin() + first, sizes.begin() + first + options.axis_count, sizes.end());
  Dims strides = contiguous_strides(sizes);
  std::rotate(strides.begin() + first, strides.end() - options.axis_count, strides.end());
  return strides;
}

Options take_options(Stack& stack) {
  return read_options([&] { return stack.take<std::int64_t>(); },
                      [&] { return stack.take<double>(); }, [&] { return stack.take<bool>(); });
}

void forward_op(StableIValue* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  Stack stack(values);
  const Operands operands = stack.take_tensors<kOperands>();
  const Options options = take_options(stack);
  stack.give(forward(operands, options, stack.take<bool>()));
}

// Only raises the errors that `forward` would.
void check_op(StableIValue* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  Stack stack(values);
  const Operands operands = stack.take_tensors<kOperands>();
  const RowNormOptions options = take_options(stack).norm;
  const Viewer view{norm_name(options.kind)};
  auto args = with_operands<RowNormForwardArgs>(view, operands);
  args.add = view.read("add", operands[kAdd]);
  args.output = view.write("input", required(operands[kInput]));
  args.output.strides.assign(args.output.sizes.size(), 1);
  row_norm_forward_workspace(args, options);
}

void backward_op(StableIValue* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  Stack stack(values);
  const auto [grad_output, grad_sum] = stack.take_tensors<2>();
  const Operands operands = stack.take_tensors<kOperands>();
  const TensorRef statistics = stack.take_tensor();
  const RowNormOptions options = take_options(stack).norm;
  std::optional<Terms> terms;
  if (const auto codes = stack.take<std::vector<std::int64_t>>(); !codes.empty()) {
    terms = {floating_dtype("row_norm", codes.front()), floating_dtype("row_norm", codes.back())};
  }
  stack.give(backward(required(grad_output), grad_sum, operands, statistics, options, terms,
                      stack.take<std::int64_t>()));
}

void implement_row_ops(torch::stable::detail::StableLibrary& library) {
  library.impl("row_norm", forward_op);
  library.impl("check_row_norm", check_op);
  library.impl("row_norm_grad", backward_op);
}

}  // namespace

Results forward(const Operands& operands, const Options& options, bool save) {
  const Viewer view{norm_name(options.norm.kind)};
  auto args = with_operands<RowNormForwardArgs>(view, operands);
  args.add = view.read("add", operands[kAdd]);
  const TensorRef input = required(operands[kInput]);
  const Dims& sizes = args.input.sizes;
  const Device device = args.input.device;
  // First, since it checks the axes.
  const Dims statistics_sizes = row_norm_statistics_sizes(sizes, options.norm);

  Results results;
  auto& [output, sum, statistics] = results;
  args.output = view.write(
      "output", output.emplace(options.contiguous
                                   ? allocate(sizes, strides_of_whole_rows(sizes, options.norm),
                                              options.out_dtype, device)
                                   : allocate_like(input, options.out_dtype, device)));
  if (options.returns_sum || (save && args.add)) {
    const bool mixed = args.add && args.add->dtype != args.input.dtype;
    sum = allocate_like(input, mixed ? DType::float32 : args.input.dtype, device);
  }
  if (save) statistics = allocate(statistics_sizes, wide_dtype(args.input.dtype), device);
  args.sum = view.write("sum", sum);
  args.statistics = view.write("statistics", statistics);
  row_norm_forward(args, options.norm,
                   CallScope(device, row_norm_forward_workspace(args, options.norm)).context());
  return results;
}

Gradients backward(TensorRef grad_output, const MaybeRef& grad_sum, const Operands& operands,
                   TensorRef statistics, const RowNormOptions& options,
                   const std::optional<Terms>& terms, std::bitset<kOperands> wanted) {
  const Viewer view{norm_name(options.kind)};
  auto args = with_operands<RowNormBackwardArgs>(view, operands);
  args.grad_output = view.read("grad_output", grad_output);
  args.grad_sum = view.read("grad_sum", grad_sum);
  args.statistics = view.read("statistics", statistics);
  const Device device = args.input.device;

  Gradients gradients;
  const auto like_input = [&](Operand operand, DType dtype) {
    if (wanted[operand])
      gradients[operand] = allocate_like(required(operands[kInput]), dtype, device);
    return view.write("gradient", gradients[operand]);
  };
  const auto like = [&](Operand operand, const std::optional<ConstTensorView>& given) {
    if (wanted[operand]) {
      if (!given) throw std::invalid_argument("row_norm: an absent operand has no gradient");
      gradients[operand] = allocate(given->sizes, given->dtype, device);
    }
    return view.write("gradient", gradients[operand]);
  };
  args.grad_input = like_input(kInput, terms ? terms->input : args.input.dtype);
  args.grad_add = like_input(kAdd, terms ? terms->add : args.input.dtype);
  args.grad_weight = like(kWeight, args.weight);
  args.grad_bias = like(kBias, args.bias);
  args.grad_input_bias = like(kInputBias, args.input_bias);
  args.grad_scale = like(kScale, args.scale);
  args.grad_shift = like(kShift, args.shift);
  if (terms) args.input_bias.reset();
  row_norm_backward(args, options,
                    CallScope(device, row_norm_backward_workspace(args, options)).context());
  return gradients;
}

STABLE_TORCH_LIBRARY_FRAGMENT(ridgeline, library) {
  const std::string operands =
      "Tensor input, Tensor? weight, Tensor? bias, Tensor? input_bias, Tensor? add, "
      "Tensor? scale, Tensor? shift, ";
  const std::string options =
      "int kind, int first_axis, int axis_count, float eps, float min_deviation, "
      "float weight_offset, float scale_offset, int activation, float negative_slope, "
      "int out_dtype, bool contiguous, bool returns_sum";
  for (const std::string& schema : {
           "row_norm(" + operands + options + ", bool save) -> Tensor[]",
           "check_row_norm(" + operands + options + ") -> ()",
           "row_norm_grad(Tensor grad_output, Tensor? grad_sum, " + operands +
               "Tensor statistics, " + options + ", int[] term_dtypes, int wanted) -> Tensor[]",
       }) {
    library.def(schema.c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(ridgeline, CPU, library) { implement_row_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(ridgeline, CUDA, library) { implement_row_ops(library); }

}  // namespace ridgeline::pytorch::rows
