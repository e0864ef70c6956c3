// The kernel of every op, for both devices: allocate the outputs and call the core.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "activations.h"
#include "call.h"
#include "format.h"
#include "framework.h"
#include "ridgeline/norm.h"

namespace ridgeline::tf_ops {

enum class Pass : std::uint8_t { forward, backward };

template <NormKind Kind, Pass Direction>
class NormKernel final : public tf::OpKernel {
 public:
  explicit NormKernel(tf::OpKernelConstruction* op)
      : OpKernel(op),
        device_(op->device_type() == tf::DEVICE_GPU ? DeviceType::cuda : DeviceType::cpu) {
    op->SetStatus(status_of([&] { read_attributes(*op); }));
  }

  void Compute(tf::OpKernelContext* op) override {
    op->SetStatus(status_of([&] {
      Call call(op, device_);
      Direction == Pass::forward ? forward(call) : backward(call);
    }));
  }

 private:
  static constexpr bool kBatch = Kind == NormKind::batch;

  void read_attributes(const tf::OpKernelConstruction& op) {
    const auto read = [&]<class T>(const char* name, T value) {
      check(op.GetAttr(name, &value));
      return value;
    };
    data_format_ = read("data_format", std::string());
    options_.eps = read("eps", 0.0F);
    if (Kind == NormKind::group) options_.num_groups = read("num_groups", std::int64_t{});
    if (!op.HasAttr("activation")) return;
    options_.activation = activation_named(read("activation", std::string()));
    options_.negative_slope = read("negative_slope", 0.0F);
  }

  void forward(Call& call) const {
    const TensorView x = call.input(0);
    NormForwardArgs args{.input = data("x", x),
                         .output = data("y", call.output(0, x.sizes)),
                         .weight = parameter("g", call.input(1)),
                         .bias = parameter("b", call.input(2))};
    const NormOptions options = options_for(args.input.sizes);
    Dims sizes = norm_saved_state(args.input, false, options).statistics_sizes;
    if (kBatch) sizes.erase(sizes.begin());
    args.mean = statistic(call.output(1, sizes));
    args.variance = statistic(call.output(2, sizes));
    norm_forward(args, options, call.context(norm_forward_workspace(args, options)));
  }

  void backward(Call& call) const {
    const TensorView x = call.input(1);
    const TensorView g = parameter("g", call.input(2));
    NormBackwardArgs args{.grad_output = data("dy", call.input(0)),
                          .input = data("x", x),
                          .weight = g,
                          .mean = statistic(call.input(num_inputs() - 2)),
                          .variance = statistic(call.input(num_inputs() - 1)),
                          .grad_input = data("dx", call.output(0, x.sizes)),
                          .grad_weight = call.output(1, g.sizes),
                          .grad_bias = call.output(2, g.sizes)};
    if (backward_takes_bias(num_inputs())) args.bias = parameter("b", call.input(3));
    const NormOptions options = options_for(args.input.sizes);
    norm_backward(args, options, call.context(norm_backward_workspace(args, options)));
  }

  // The core's batch and instance norm refuse one value per statistic, as PyTorch's do. A group
  // per channel is then the same computation, and is accepted.
  NormOptions options_for(const Dims& sizes) const {
    NormOptions options = options_;
    const bool single = std::all_of(sizes.begin() + 2, sizes.end(), [](auto n) { return n == 1; });
    if (Kind != NormKind::group && single && (!kBatch || sizes[0] == 1) && sizes[1] > 0) {
      options.kind = NormKind::group;
      options.num_groups = sizes[1];
    }
    return options;
  }

  // The same memory, with its axes in the core's order: (N, C, spatial...).
  TensorView data(const char* name, const TensorView& view) const {
    const int rank = static_cast<int>(view.sizes.size());
    if (rank < 2) reject_rank(name, "2 or more", view);
    const auto [sample, channel] = axes_of(data_format_, rank);
    TensorView result = view;
    result.sizes = {view.sizes[sample], view.sizes[channel]};
    result.strides = {view.strides[sample], view.strides[channel]};
    for (int axis = 0; axis < rank; ++axis) {
      if (axis == sample || axis == channel) continue;
      result.sizes.push_back(view.sizes[axis]);
      result.strides.push_back(view.strides[axis]);
    }
    return result;
  }

  // The core would take a matrix too, as a parameter per sample.
  static TensorView parameter(const char* name, const TensorView& view) {
    if (view.sizes.size() != 1) reject_rank(name, "1", view);
    return view;
  }

  // The core holds batch norm's statistics as (1, C).
  static TensorView statistic(TensorView view) {
    if (!kBatch) return view;
    view.sizes.insert(view.sizes.begin(), 1);
    view.strides = contiguous_strides(view.sizes);
    return view;
  }

  [[noreturn]] static void reject_rank(const char* name, const char* rank, const TensorView& view) {
    throw std::invalid_argument(absl::StrCat(norm_name(Kind), ": ", name, " must have rank ", rank,
                                             ", got ", view.sizes.size()));
  }

  DeviceType device_;
  std::string data_format_;
  NormOptions options_{.kind = Kind};
};

}  // namespace ridgeline::tf_ops
