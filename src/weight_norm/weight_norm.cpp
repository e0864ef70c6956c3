// The public entry points: validate every weight, then sort them into batches and loners.
#include "ridgeline/weight_norm.h"

#include <array>
#include <list>

#include "core/trace.h"
#include "weight_norm/as_norm.h"
#include "weight_norm/slices.h"

namespace ridgeline {
namespace weight_norm {
namespace {

constexpr std::size_t kCrowd = 8;

template <class Void>
Table table_of(const BasicTensorView<Void>& view, int axis) {
  return {const_cast<void*>(view.data), view.dtype, 0, slice_stride(view, axis)};
}

// Empty if the large tensors are not all laid out alike.
std::optional<Weight> weight_of(const WeightNormForwardArgs& args, int axis) {
  if (!same_layout(args.v.sizes, args.v.strides, args.output.strides)) return {};
  return Weight{.v = args.v.data,
                .result = args.output.data,
                .g = table_of(args.g, axis),
                .norms = args.norms ? table_of(*args.norms, axis) : Table{}};
}

std::optional<Weight> weight_of(const WeightNormBackwardArgs& args, int axis) {
  const auto like_v = [&](const auto& view) {
    return same_layout(args.v.sizes, args.v.strides, view.strides);
  };
  if (!like_v(args.grad_output) || (args.grad_v && !like_v(*args.grad_v))) return {};
  return Weight{.v = args.v.data,
                .grad_output = args.grad_output.data,
                .result = args.grad_v ? args.grad_v->data : nullptr,
                .g = table_of(args.g, axis),
                .norms = table_of(args.norms, axis),
                .grad_g = args.grad_g ? table_of(*args.grad_g, axis) : Table{}};
}

template <class Args>
class Prepared {
 public:
  static constexpr const char* kOp =
      std::is_same_v<Args, WeightNormForwardArgs> ? "weight_norm" : "weight_norm_backward";

  Prepared(std::span<const Args> weights, const WeightNormOptions& options)
      : weights_(weights),
        check_{kOp, weights.empty() ? Device{} : weights.front().v.device},
        eps_(options.eps) {
    check_.require(eps_ >= 0, "eps must not be negative, got ", eps_);
    const bool on_gpu = check_.device.type == DeviceType::cuda;
    if (on_gpu) cuda::gpu(check_.device.index);
    const bool batches = on_gpu && !norm::tuning_from_environment().forced;
    for (std::size_t index = 0; index < weights.size(); ++index) {
      const Args& args = weights[index];
      const int axis = validate_numbered(index);
      if (batches && add_to_batch(args, axis)) continue;
      // They run one after another, so they share the workspace.
      const AsNorm<Args>& loner = loners_.emplace_back(check_, args, axis, eps_);
      workspace_bytes_ = std::max(workspace_bytes_, loner->workspace_bytes());
    }
  }

  std::size_t workspace_bytes() const { return workspace_bytes_; }

  void run(const Context& context) const {
    check_.workspace(context, workspace_bytes_);
    if constexpr (cuda::kBuilt) {
      for (std::size_t dtype = 0; dtype < batches_.size(); ++dtype) {
        if (batches_[dtype].empty()) continue;
        run_on_gpu(batches_[dtype], static_cast<DType>(dtype), eps_, check_.device.index,
                   context.stream);
      }
    }
    for (const AsNorm<Args>& loner : loners_) loner->run(context);
  }

  std::string describe(const Context& context) const {
    if (weights_.size() != 1) {
      return concat(weights_.size(), " weights ", check_.device,
                    " batched=", weights_.size() - loners_.size());
    }
    if (!loners_.empty()) return loners_.front()->describe(context);
    const ConstTensorView& v = weights_.front().v;
    return concat(v.sizes, " ", v.dtype, " ", v.device, " plan=slices");
  }

 private:
  int validate_numbered(std::size_t index) const {
    try {
      return validate(check_, weights_[index]);
    } catch (const std::invalid_argument& error) {
      if (weights_.size() == 1) throw;
      throw std::invalid_argument(concat(error.what(), " (weight ", index, ")"));
    }
  }

  bool add_to_batch(const Args& args, int axis) {
    std::optional<Weight> weight = weight_of(args, axis);
    if (!weight) return false;
    const bool aligned = is_aligned(weight->v, kPackBytes) &&
                         is_aligned(weight->result, kPackBytes) &&
                         is_aligned(weight->grad_output, kPackBytes);
    const auto split = split_slices(args.v, axis, aligned, weights_.size() > kCrowd);
    if (!split) return false;
    weight->split = *split;
    batches_.at(static_cast<int>(args.v.dtype)).push_back(*weight);
    return true;
  }

  std::span<const Args> weights_;
  Checker check_;
  double eps_;
  std::array<std::vector<Weight>, 4> batches_;  // by dtype
  std::list<AsNorm<Args>> loners_;
  std::size_t workspace_bytes_ = 0;
};

template <class Args>
void run(std::span<const Args> weights, const WeightNormOptions& options, const Context& context) {
  const Trace trace(Prepared<Args>::kOp);
  const Prepared prepared(weights, options);
  trace.run([&] { prepared.run(context); }, [&] { return prepared.describe(context); });
}

}  // namespace
}  // namespace weight_norm

std::size_t weight_norm_forward_workspace(std::span<const WeightNormForwardArgs> weights,
                                          const WeightNormOptions& options) {
  return weight_norm::Prepared(weights, options).workspace_bytes();
}

void weight_norm_forward(std::span<const WeightNormForwardArgs> weights,
                         const WeightNormOptions& options, const Context& context) {
  weight_norm::run(weights, options, context);
}

std::size_t weight_norm_backward_workspace(std::span<const WeightNormBackwardArgs> weights,
                                           const WeightNormOptions& options) {
  return weight_norm::Prepared(weights, options).workspace_bytes();
}

void weight_norm_backward(std::span<const WeightNormBackwardArgs> weights,
                          const WeightNormOptions& options, const Context& context) {
  weight_norm::run(weights, options, context);
}

}  // namespace ridgeline
