// torch.ops.ridgeline.*: weight norm. Autograd and shape functions are in Python.
#include "ridgeline/weight_norm.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "pool.h"
#include "realign.h"

namespace ridgeline::pytorch {
namespace {

using Tensors = std::vector<Tensor>;
using Ints = std::vector<int64_t>;

constexpr Viewer kView{"weight_norm"};

// PyTorch's -1 is the whole tensor, though -2 counts from the end.
std::optional<int64_t> axis_of(int64_t dim) {
  return dim == -1 ? std::nullopt : std::optional(dim);
}

void check_lengths(const Tensors& vs, const Tensors& gs, const Ints& dims) {
  if (vs.empty() || gs.size() != vs.size() || dims.size() != vs.size()) {
    throw std::invalid_argument("weight_norm: vs, gs and dims must have one length, above zero");
  }
}

template <class Args>
void run(const std::vector<Args>& weights, double eps) {
  if (weights.empty()) return;
  const Device device = weights.front().v.device;
  if constexpr (std::is_same_v<Args, WeightNormForwardArgs>) {
    const CallScope scope(device, weight_norm_forward_workspace(weights, {eps}));
    weight_norm_forward(weights, {eps}, scope.context());
  } else {
    const CallScope scope(device, weight_norm_backward_workspace(weights, {eps}));
    weight_norm_backward(weights, {eps}, scope.context());
  }
}

// The norms of a whole call lie end to end in one tensor, of the widest dtype that any needs.
template <class Void>
class NormsCursor {
 public:
  explicit NormsCursor(BasicTensorView<Void> all) : all_(std::move(all)) {}

  BasicTensorView<Void> take(int64_t count, DType of_v) {
    if (all_.sizes.size() != 1 || taken_ + count > all_.sizes[0] ||
        (count > 1 && all_.strides[0] != 1) ||
        (all_.dtype != DType::float64 && all_.dtype != wide_dtype(of_v))) {
      throw std::invalid_argument("weight_norm: norms must be what the forward call returned");
    }
    Void* data = advance(all_, std::exchange(taken_, taken_ + count));
    return {data, wide_dtype(of_v), {count}, {1}, all_.device};
  }

 private:
  BasicTensorView<Void> all_;
  int64_t taken_ = 0;
};

// Returns the weights and then, if `save`, the norms.
Tensors weight_norm(const Tensors& vs, const Tensors& gs, const Ints& dims, double eps, bool save,
                    bool pooled) {
  check_lengths(vs, gs, dims);
  std::vector<WeightNormForwardArgs> weights;
  weights.reserve(vs.size());
  int64_t slices = 0;
  DType widest = DType::float32;
  for (std::size_t i = 0; i < vs.size(); ++i) {
    weights.push_back({kView.read("v", vs[i]), kView.read("g", gs[i]), axis_of(dims[i])});
    slices += gs[i].numel();
    widest = std::max(widest, wide_dtype(weights[i].v.dtype));
  }

  Pool pool(pooled);
  for (std::size_t i = 0; i < vs.size(); ++i) pool.request(vs[i], weights[i].v, weights[i].output);
  Tensors results = pool.allocate_all();
  if (save) {
    results.push_back(allocate({slices}, widest, weights.front().v.device));
    NormsCursor norms(kView.write("norms", results.back()));
    for (std::size_t i = 0; i < vs.size(); ++i) {
      weights[i].norms = norms.take(gs[i].numel(), weights[i].v.dtype);
    }
  }
  run(weights, eps);
  return results;
}

// `wanted` has a bit each for v and g, per weight. `grads` is for the weights that want any.
Tensors weight_norm_grad(const Tensors& grads, const Tensors& vs, const Tensors& gs,
                         const Tensor& all_norms, const Ints& dims, const Ints& wanted, double eps,
                         bool pooled) {
  check_lengths(vs, gs, dims);
  if (wanted.size() != vs.size() || std::ranges::count(wanted, 0) + grads.size() != vs.size()) {
    throw std::invalid_argument("weight_norm: grads must match wanted");
  }
  NormsCursor norms(kView.read("norms", all_norms));
  std::vector<WeightNormBackwardArgs> weights;
  weights.reserve(grads.size());
  Pool pool(pooled);
  for (std::size_t i = 0; i < vs.size(); ++i) {
    if (wanted[i] == 0) {
      norms.take(gs[i].numel(), DType::float32);
      continue;
    }
    const Tensor& grad = grads[weights.size()];
    WeightNormBackwardArgs& args = weights.emplace_back(
        WeightNormBackwardArgs{kView.read("grad_output", grad), kView.read("v", vs[i]),
                               kView.read("g", gs[i]), axis_of(dims[i])});
    args.norms = norms.take(gs[i].numel(), args.v.dtype);
    if ((wanted[i] & 1) != 0) pool.request(vs[i], args.v, args.grad_v.emplace());
    if ((wanted[i] & 2) != 0) pool.request(gs[i], args.g, args.grad_g.emplace());
  }
  Tensors results = pool.allocate_all();
  run(weights, eps);
  return results;
}

// Only raises the errors that `weight_norm` would, for callers that go on with plain ops.
void check_weight_norm(const Tensor& v, const Tensor& g, int64_t dim, double eps) {
  WeightNormForwardArgs args{kView.read("v", v), kView.read("g", g), axis_of(dim),
                             kView.write("v", v)};
  args.output.strides.assign(args.output.sizes.size(), 1);
  weight_norm_forward_workspace({&args, 1}, {eps});
}

void weight_norm_out(const Tensor& output, const Tensor& norms, const Tensor& v, const Tensor& g,
                     int64_t dim) {
  run<WeightNormForwardArgs>({{kView.read("v", v), kView.read("g", g), axis_of(dim),
                               kView.write("output", output), kView.write("norms", norms)}},
                             0);
}

void weight_norm_grad_out(const Tensor& grad_v, const Tensor& grad_g, const Tensor& grad,
                          const Tensor& v, const Tensor& g, const Tensor& norms, int64_t dim) {
  run<WeightNormBackwardArgs>(
      {{kView.read("grad_output", grad), kView.read("v", v), kView.read("g", g), axis_of(dim),
        kView.read("norms", norms), kView.write("grad_v", grad_v), kView.write("grad_g", grad_g)}},
      0);
}

void implement_weight_norm_ops(torch::stable::detail::StableLibrary& library) {
  implement<weight_norm>(library, "weight_norm");
  implement<weight_norm>(library, "weight_norm_eager");
  implement<weight_norm_grad>(library, "weight_norm_grad");
  implement<check_weight_norm>(library, "check_weight_norm");
  implement<weight_norm_out, 0, 1>(library, "weight_norm_out");
  implement<weight_norm_grad_out, 0, 1>(library, "weight_norm_grad_out");
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ridgeline, library) {
  // The eager twin is spared the Python autograd kernel that the compiler needs.
  const std::string forward =
      "(Tensor[] vs, Tensor[] gs, int[] dims, float eps, bool save, bool pooled) -> Tensor[]";
  library.def(("weight_norm" + forward).c_str());
  library.def(("weight_norm_eager" + forward).c_str());
  library.def(
      "weight_norm_grad(Tensor[] grads, Tensor[] vs, Tensor[] gs, Tensor norms, int[] dims, "
      "int[] wanted, float eps, bool pooled) -> Tensor[]");
  library.def("check_weight_norm(Tensor v, Tensor g, int dim, float eps) -> ()");
  library.def(
      "weight_norm_out(Tensor(a!) output, Tensor(b!) norms, Tensor v, Tensor g, int dim) -> ()");
  library.def(
      "weight_norm_grad_out(Tensor(a!) grad_v, Tensor(b!) grad_g, Tensor grad, Tensor v, Tensor g, "
      "Tensor norms, int dim) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(ridgeline, CPU, library) { implement_weight_norm_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(ridgeline, CUDA, library) { implement_weight_norm_ops(library); }

}  // namespace ridgeline::pytorch
