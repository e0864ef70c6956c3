#include "sparse/validate.h"

#include <algorithm>

namespace ridgeline::sparse {
namespace {

bool is_accumulable(DType dtype) { return is_floating(dtype) && dtype != DType::float64; }
bool is_eight_bit(DType dtype) { return dtype == DType::int8 || dtype == DType::float8_e4m3fn; }

/// The one stride that steps through the first `axes` axes in order, if there is one.
template <class Void>
std::optional<int64_t> joint_stride(const BasicTensorView<Void>& view, std::size_t axes) {
  int64_t stride = 0, covered = 1;
  for (std::size_t axis = axes; axis-- > 0;) {
    if (view.sizes[axis] == 1) continue;
    if (covered == 1) stride = view.strides[axis];
    if (view.strides[axis] != stride * covered) {
      return element_count(view.sizes) == 0 ? std::optional<int64_t>(0) : std::nullopt;
    }
    covered *= view.sizes[axis];
  }
  return stride;
}

template <class Void>
BasicTensorView<Void> transposed(const BasicTensorView<Void>& matrix) {
  return {matrix.data,
          matrix.dtype,
          {matrix.sizes[1], matrix.sizes[0]},
          {matrix.strides[1], matrix.strides[0]},
          matrix.device};
}

void check_input_dtype(const Checker& check, const char* name, DType given, DType weight,
                       const SparseOptions& options) {
  if (!options.quantize_input) {
    check.require(given == weight, name, " must be ", weight, ", as the sparse matrix is, got ",
                  given);
    return;
  }
  check.require(is_eight_bit(weight), "quantize_input needs an 8-bit sparse matrix, got ", weight);
  check.require(is_accumulable(given), name, " must be float16, bfloat16 or float32, got ", given);
}

/// Any shape with one long axis at most: checkpoints keep scales as columns.
RowValues row_values(const Checker& check, const char* name,
                     const std::optional<ConstTensorView>& view, int64_t rows, bool may_be_one) {
  if (!view) return {};
  check.view(name, *view);
  check.require(
      is_accumulable(view->dtype) || is_eight_bit(view->dtype) || view->dtype == DType::int32, name,
      " must be float16, bfloat16, float32, float8_e4m3fn, int8 or int32, got ", view->dtype);
  const int64_t count = element_count(view->sizes);
  const bool fits = count == 1 ? may_be_one || rows == 1
                               : count == rows && std::ranges::count(view->sizes, rows) > 0;
  check.require(fits, name, " must have ", may_be_one ? "one value or " : "", "the length ", rows,
                ", got the shape ", view->sizes);
  return {view->data, view->dtype, joint_stride(*view, view->sizes.size()).value_or(0)};
}

Pairing pairing_of(const Epilogue& epilogue) {
  const auto pairs = [&](int64_t count, int64_t stride, int64_t others, int64_t other_stride) {
    return stride == 1 && count % 2 == 0 && (others == 1 || other_stride % 2 == 0);
  };
  if (!is_aligned(epilogue.output, 2 * element_bytes(epilogue.dtype))) return Pairing::none;
  if (pairs(epilogue.rows, epilogue.row_stride, epilogue.tokens, epilogue.token_stride)) {
    return Pairing::rows;
  }
  const bool by_tokens =
      pairs(epilogue.tokens, epilogue.token_stride, epilogue.rows, epilogue.row_stride);
  return by_tokens ? Pairing::tokens : Pairing::none;
}

/// Both views have the tokens first.
Problem describe(const Checker& check, const ConstSparseView& weight, ConstTensorView input,
                 const TensorView& output, const SparseOptions& options) {
  const bool integers = weight.dtype == DType::int8 && output.dtype == DType::int32;
  check.require(
      is_accumulable(output.dtype) || output.dtype == weight.dtype || integers,
      "the result must be float16, bfloat16, float32, the sparse matrix's dtype, or int32 "
      "for int8, got ",
      output.dtype, " for ", weight.dtype);
  check.require(options.activation <= Activation::gelu,
                "activation must be none, relu, leaky_relu, silu or gelu, got the code ",
                static_cast<int>(options.activation));
  check.require(!integers || options.activation <= Activation::relu,
                "an int32 result takes no activation but relu");

  const std::size_t leading = input.sizes.size() - 1;
  const std::optional<int64_t> output_stride = joint_stride(output, leading);
  check.require(output_stride.has_value(),
                "output's leading axes must be evenly spaced, got the strides ", output.strides);
  Epilogue epilogue{.rows = weight.rows,
                    .tokens = element_count({input.sizes.begin(), input.sizes.end() - 1}),
                    .scale = options.scale,
                    .activation = options.activation,
                    .output = output.data,
                    .dtype = output.dtype,
                    .row_stride = output.strides.back(),
                    .token_stride = output_stride.value_or(0)};
  epilogue.pairing = pairing_of(epilogue);
  const std::optional<int64_t> token_stride = joint_stride(input, leading);
  return {weight, std::move(input), token_stride, epilogue};
}

void add_token_scale(const Checker& check, const ConstTensorView& scale, const Dims& input_sizes,
                     Epilogue& epilogue) {
  check.view("input_scale", scale);
  check.require(scale.dtype == DType::float32, "input_scale must be float32, got ", scale.dtype);
  const auto long_axes = [](Dims sizes) {
    std::erase(sizes, 1);
    return sizes;
  };
  const Dims given = long_axes(scale.sizes), leading(input_sizes.begin(), input_sizes.end() - 1);
  check.require(given.empty() || given == Dims{epilogue.tokens} || given == long_axes(leading),
                "input_scale must have one value or the shape ", leading, ", got ", scale.sizes);
  const std::optional<int64_t> stride = joint_stride(scale, scale.sizes.size());
  check.require(stride.has_value(), "input_scale must be evenly spaced, got the strides ",
                scale.strides);
  epilogue.token_scale = static_cast<const float*>(scale.data);
  epilogue.token_scale_stride = stride.value_or(0);
}

}  // namespace

void check_dtype(const Checker& check, const char* name, DType dtype) {
  check.require(is_accumulable(dtype) || is_eight_bit(dtype), name,
                " must be float16, bfloat16, float32, int8 or float8_e4m3fn, got ", dtype);
}

void check_matrix(const Checker& check, const char* name, int64_t rows, int64_t columns,
                  DType dtype) {
  constexpr double kMostElements = 0x1p52;  // so that byte counts, with padding, cannot overflow
  check_dtype(check, name, dtype);
  check.require(rows >= 0 && columns >= 0 && (rows + 1.0) * (columns + 1.0) < kMostElements, name,
                " has the impossible shape (", rows, ", ", columns, ")");
  check.require(columns % kGroupColumns == 0, name, " must have a multiple of 4 columns, got ",
                columns);
}

void check_sparse(const Checker& check, const char* name, const ConstSparseView& view) {
  check_matrix(check, name, view.rows, view.columns, view.dtype);
  check.require(view.device == check.device, name, " must be on ", check.device, ", got ",
                view.device);
  check.require(view.data != nullptr || view.rows * view.columns == 0, name,
                " must have data, got a null pointer");
  check.require(is_aligned(view.data, kPackBytes), name, " must be aligned to ", kPackBytes,
                " bytes, got the address ", view.data);
}

Problem validate(const Checker& check, const SparseLinearArgs& args, const SparseOptions& options) {
  const ConstSparseView& weight = args.weight;
  check_sparse(check, "weight", weight);
  check.view("input", args.input);
  check.require(!args.input.sizes.empty() && args.input.sizes.back() == weight.columns,
                "input must have the shape (..., ", weight.columns, "), got ", args.input.sizes);
  check_input_dtype(check, "input", args.input.dtype, weight.dtype, options);
  Dims sizes = args.input.sizes;
  sizes.back() = weight.rows;
  check.tensor("output", args.output, sizes, args.output.dtype);

  Problem problem = describe(check, weight, args.input, args.output, options);
  Epilogue& epilogue = problem.epilogue;
  epilogue.bias = row_values(check, "bias", args.bias, weight.rows, false);
  epilogue.row_scale = row_values(check, "weight_scale", args.weight_scale, weight.rows, true);
  if (args.input_scale) {
    check.require(!options.quantize_input, "input_scale must be absent with quantize_input");
    add_token_scale(check, *args.input_scale, args.input.sizes, epilogue);
  }
  return problem;
}

Problem validate(const Checker& check, const SparseMatmulArgs& args, const SparseOptions& options) {
  check_sparse(check, "a", args.a);
  check.view("b", args.b);
  check.require(args.b.sizes.size() == 2 && args.b.sizes[0] == args.a.columns,
                "b must have the shape (", args.a.columns, ", n), got ", args.b.sizes);
  check_input_dtype(check, "b", args.b.dtype, args.a.dtype, options);
  check.tensor("output", args.output, {args.a.rows, args.b.sizes[1]}, args.output.dtype);

  Problem problem = describe(check, args.a, transposed(args.b), transposed(args.output), options);
  problem.epilogue.bias = row_values(check, "bias", args.bias, args.a.rows, false);
  problem.epilogue.row_scale = row_values(check, "alpha", args.alpha, args.a.rows, true);
  return problem;
}

}  // namespace ridgeline::sparse
