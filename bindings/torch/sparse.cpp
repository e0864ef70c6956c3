// torch.ops.ridgeline.*: 2:4 sparse matrices. Autograd and shape functions are in Python.
//
// A matrix is a uint8 tensor of packed bytes and a `form`: its packing's version, its DType, its
// rows and its columns. An exported program keeps the form, so the version is checked at each call.
#include "ridgeline/sparse.h"

#include <torch/csrc/stable/library.h>

#include <string>
#include <tuple>

#include "realign.h"
#include "tensors.h"

namespace ridgeline::pytorch {
namespace {

constexpr Viewer viewer(const char* op) {
  return {op, "float16, bfloat16, float32, int8 or float8_e4m3fn"};
}

[[noreturn]] void refuse(const char* op, const std::string& message) {
  throw std::invalid_argument(op + (": " + message));
}

DType dtype_of(const char* op, int64_t code) {
  if (code < 0 || code > static_cast<int>(DType::float8_e4m3fn)) refuse(op, "unknown dtype");
  return static_cast<DType>(code);
}

ConstSparseView sparse_view(const char* op, const Tensor& packed, const Dims& form) {
  if (form.size() != 4 || form[0] != sparse_packing_version()) {
    refuse(op,
           "this weight was packed by another release of Ridgeline, whose kernels read other "
           "bytes. Load the model from its state_dict or checkpoint, and export it again");
  }
  const ConstTensorView bytes = viewer(op).read("the packed weight", packed);
  const ConstSparseView view{bytes.data, dtype_of(op, form[1]), form[2], form[3], bytes.device};
  const int64_t expected = sparse_packed_bytes(view.rows, view.columns, view.dtype);
  if (bytes.dtype != DType::uint8 || packed.numel() != expected || !packed.is_contiguous()) {
    refuse(op, "the packed weight must be " + std::to_string(expected) + " contiguous bytes");
  }
  return view;
}

/// Allocates the packed bytes. For a bad shape or dtype there are none, and `fill` says why.
template <class Fill>
Tensor pack(const char* op, SparseView view, const Fill& fill) {
  int64_t bytes = 0;
  try {
    bytes = sparse_packed_bytes(view.rows, view.columns, view.dtype);
  } catch (const std::invalid_argument&) {
    fill(view, Context{});
    throw;
  }
  Tensor packed = allocate({bytes}, DType::uint8, view.device);
  view.data = viewer(op).write("the packed weight", packed).data;
  const CallScope scope(view.device, sparse_conversion_workspace(view.device));
  fill(view, scope.context());
  return packed;
}

Tensor prune(const Tensor& weight) {
  constexpr Viewer kView = viewer("sparse_prune");
  const ConstTensorView dense = kView.read("weight", weight);
  Tensor pruned = allocate(dense.sizes, dense.dtype, dense.device);
  const CallScope scope(dense.device, sparse_conversion_workspace(dense.device));
  sparse_prune(dense, kView.write("the result", pruned), scope.context());
  return pruned;
}

Tensor compress(const Tensor& weight) {
  constexpr Viewer kView = viewer("sparse_compress");
  const ConstTensorView dense = kView.read("weight", weight);
  const Dims sizes = dense.sizes.size() == 2 ? dense.sizes : Dims{0, 0};
  return pack(kView.op, {nullptr, dense.dtype, sizes[0], sizes[1], dense.device},
              [&](const SparseView& view, const Context& context) {
                sparse_compress(dense, view, context);
              });
}

Tensor from_bitmask(const Tensor& values, const Tensor& bitmask) {
  constexpr Viewer kView = viewer("sparse_from_bitmask");
  const ConstTensorView kept = kView.read("values", values), mask = kView.read("bitmask", bitmask);
  if (kept.sizes.size() != 2) refuse(kView.op, "values must be a matrix");
  return pack(kView.op, {nullptr, kept.dtype, kept.sizes[0], 2 * kept.sizes[1], kept.device},
              [&](const SparseView& view, const Context& context) {
                sparse_from_bitmask(kept, mask, view, context);
              });
}

std::tuple<Tensor, Tensor> to_bitmask(const Tensor& packed, const Dims& form) {
  constexpr Viewer kView = viewer("sparse_to_bitmask");
  const ConstSparseView view = sparse_view(kView.op, packed, form);
  const Tensor values = allocate({view.rows, view.columns / 2}, view.dtype, view.device);
  const Tensor bitmask = allocate({view.rows, (view.columns + 7) / 8}, DType::uint8, view.device);
  const CallScope scope(view.device, 0);
  sparse_to_bitmask(view, kView.write("values", values), kView.write("bitmask", bitmask),
                    scope.context());
  return {values, bitmask};
}

Tensor to_dense(const Tensor& packed, const Dims& form) {
  constexpr Viewer kView = viewer("sparse_to_dense");
  const ConstSparseView view = sparse_view(kView.op, packed, form);
  Tensor dense = allocate({view.rows, view.columns}, view.dtype, view.device);
  const CallScope scope(view.device, 0);
  sparse_to_dense(view, kView.write("the result", dense), scope.context());
  return dense;
}

int algorithm_of(const char* op, int64_t id) {
  if (id != static_cast<int>(id)) refuse(op, "alg_id is out of range, got " + std::to_string(id));
  return static_cast<int>(id);
}

Tensor linear(const Tensor& input, const Tensor& packed, const MaybeTensor& bias,
              const MaybeTensor& weight_scale, const MaybeTensor& input_scale, const Dims& form,
              double scale, int64_t activation, bool quantize, int64_t out_dtype,
              int64_t algorithm) {
  constexpr Viewer kView = viewer("sparse_linear");
  SparseLinearArgs args{.input = kView.read("input", input),
                        .weight = sparse_view(kView.op, packed, form),
                        .bias = kView.read("bias", bias),
                        .weight_scale = kView.read("weight_scale", weight_scale),
                        .input_scale = kView.read("input_scale", input_scale)};
  // No memory for a result that is about to be refused.
  const bool fits = !args.input.sizes.empty() && args.input.sizes.back() == args.weight.columns;
  Dims sizes = fits ? args.input.sizes : Dims{0};
  sizes.back() = args.weight.rows;
  Tensor output = allocate(sizes, dtype_of(kView.op, out_dtype), args.weight.device);
  args.output = kView.write("output", output);
  const SparseOptions options{scale, static_cast<Activation>(activation), quantize,
                              algorithm_of(kView.op, algorithm)};
  const CallScope scope(args.weight.device, sparse_linear_workspace(args, options));
  sparse_linear(args, options, scope.context());
  return output;
}

std::pair<SparseMatmulArgs, Tensor> prepare_matmul(const Viewer& view, const Tensor& packed,
                                                   const Tensor& b, const MaybeTensor& bias,
                                                   const MaybeTensor& alpha, const Dims& form,
                                                   int64_t out_dtype, bool transposed) {
  SparseMatmulArgs args{.a = sparse_view(view.op, packed, form),
                        .b = view.read("b", b),
                        .bias = view.read("bias", bias),
                        .alpha = view.read("alpha", alpha)};
  const int64_t m = args.a.rows, n = args.b.sizes.size() == 2 ? args.b.sizes[1] : 0;
  Tensor output =
      allocate(transposed ? Dims{n, m} : Dims{m, n}, dtype_of(view.op, out_dtype), args.a.device);
  args.output = view.write("output", output);
  if (transposed) {
    std::swap(args.output.sizes[0], args.output.sizes[1]);
    std::swap(args.output.strides[0], args.output.strides[1]);
  }
  return {std::move(args), std::move(output)};
}

Tensor matmul(const Tensor& packed, const Tensor& b, const MaybeTensor& bias,
              const MaybeTensor& alpha, const Dims& form, double scale, int64_t out_dtype,
              bool transposed, int64_t algorithm) {
  constexpr Viewer kView = viewer("sparse_matmul");
  const auto [args, output] =
      prepare_matmul(kView, packed, b, bias, alpha, form, out_dtype, transposed);
  const SparseOptions options{.scale = scale, .algorithm = algorithm_of(kView.op, algorithm)};
  const CallScope scope(args.a.device, sparse_matmul_workspace(args, options));
  sparse_matmul(args, options, scope.context());
  return output;
}

int64_t search(const Tensor& packed, const Tensor& b, const MaybeTensor& bias,
               const MaybeTensor& alpha, const Dims& form, double scale, int64_t out_dtype,
               bool transposed) {
  const auto [args, output] =
      prepare_matmul(viewer("sparse_search"), packed, b, bias, alpha, form, out_dtype, transposed);
  const CallScope scope(args.a.device, sparse_search_workspace(args, {scale}));
  return sparse_search(args, {scale}, scope.context());
}

int64_t algorithm_count(const Tensor& packed, const Dims& form) {
  const ConstSparseView view = sparse_view("sparse_algorithm_count", packed, form);
  return sparse_algorithm_count(view.dtype, view.device);
}

int64_t packing_version() { return sparse_packing_version(); }

int64_t packed_bytes(int64_t dtype, int64_t rows, int64_t columns) {
  return sparse_packed_bytes(rows, columns, dtype_of("sparse_packed_bytes", dtype));
}

void implement_sparse_ops(torch::stable::detail::StableLibrary& library) {
  implement<prune>(library, "sparse_prune");
  implement<compress>(library, "sparse_compress");
  implement<from_bitmask>(library, "sparse_from_bitmask");
  implement<to_bitmask>(library, "sparse_to_bitmask");
  implement<to_dense>(library, "sparse_to_dense");
  implement<linear>(library, "sparse_linear");
  implement<linear>(library, "sparse_linear_eager");
  implement<matmul>(library, "sparse_matmul");
  implement<search>(library, "sparse_search");
  implement<algorithm_count>(library, "sparse_algorithm_count");
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ridgeline, library) {
  library.def("sparse_prune(Tensor weight) -> Tensor");
  library.def("sparse_compress(Tensor weight) -> Tensor");
  library.def("sparse_from_bitmask(Tensor values, Tensor bitmask) -> Tensor");
  library.def("sparse_to_bitmask(Tensor packed, int[] form) -> (Tensor, Tensor)");
  library.def("sparse_to_dense(Tensor packed, int[] form) -> Tensor");
  // The eager twin is spared the Python autograd kernel that the compiler needs.
  const std::string linear =
      "(Tensor input, Tensor packed, Tensor? bias, Tensor? weight_scale, Tensor? input_scale, "
      "int[] form, float scale, int activation, bool quantize, int out_dtype, int alg_id) -> "
      "Tensor";
  library.def(("sparse_linear" + linear).c_str());
  library.def(("sparse_linear_eager" + linear).c_str());
  const std::string product =
      "(Tensor packed, Tensor b, Tensor? bias, Tensor? alpha, int[] form, float scale, "
      "int out_dtype, bool transpose_result";
  library.def(("sparse_matmul" + product + ", int alg_id) -> Tensor").c_str());
  library.def(("sparse_search" + product + ") -> int").c_str());
  library.def("sparse_algorithm_count(Tensor packed, int[] form) -> int");
  library.def("sparse_packing_version() -> int");
  library.def("sparse_packed_bytes(int dtype, int rows, int columns) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(ridgeline, CPU, library) { implement_sparse_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(ridgeline, CUDA, library) { implement_sparse_ops(library); }

STABLE_TORCH_LIBRARY_IMPL(ridgeline, CompositeExplicitAutograd, library) {
  library.impl("sparse_packing_version", TORCH_BOX(&packing_version));
  library.impl("sparse_packed_bytes", TORCH_BOX(&packed_bytes));
}

}  // namespace ridgeline::pytorch
