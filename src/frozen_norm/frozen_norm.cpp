// The public entry points: validate, bring the large tensors into one layout, and run.
#include "ridgeline/frozen_norm.h"

#include "core/check.h"
#include "core/staging.h"
#include "core/trace.h"
#include "cuda/runtime.h"
#include "frozen_norm/call.h"

namespace ridgeline {
namespace frozen {
namespace {

template <class T>
const T* pointer_to(const std::optional<T>& view) {
  return view ? &*view : nullptr;
}

template <class Args>
class Prepared {
 public:
  static constexpr bool kForward = std::is_same_v<Args, FrozenNormForwardArgs>;
  static constexpr const char* kOp = kForward ? "frozen_norm" : "frozen_norm_backward";

  Prepared(const Args& args, const FrozenNormOptions& options)
      : args_(args), given_(given(args)), check_{kOp, given_.device}, staging_(strides()) {
    const Dims& sizes = given_.sizes;
    check_.require(options.eps >= 0, "eps must not be negative, got ", options.eps);
    check_.require(options.activation == Activation::none || is_gate(options.activation),
                   "activation must be none, relu or leaky_relu");
    check_.tensor("coefficients", args.coefficients, {2, sizes[1]}, wide_dtype(given_.dtype));
    check_.require(
        sizes[1] == 0 || same_layout({2, sizes[1]}, args.coefficients.strides, {sizes[1], 1}),
        "coefficients must be contiguous");
    call_ = {.backward = !kForward,
             .size = element_count(sizes),
             .channels = sizes[1],
             .inner = sizes[1] == 1 ? element_count(sizes) : strides()[1],
             .activation = options.activation,
             .negative_slope = options.negative_slope,
             .eps = options.eps,
             .coefficients = const_cast<void*>(static_cast<const void*>(args.coefficients.data))};
    if (args.mask) {
      check_.tensor("mask", *args.mask, {frozen_norm_mask_bytes(call_.size)}, DType::uint8);
      check_.require(args.mask->sizes[0] <= 1 || args.mask->strides[0] == 1,
                     "mask must be contiguous");
      call_.mask =
          static_cast<std::uint8_t*>(const_cast<void*>(static_cast<const void*>(args.mask->data)));
    }
    for_each_large([&](const char* name, const auto* view, Table&) {
      if (view != nullptr) check_floating(name, *view, sizes);
      staging_.add(view, workspace_);
    });
    add_others(args);
    call_.quads = staging_.aligned() && is_aligned(call_.coefficients, kPackBytes) &&
                  given_.dtype != DType::float64 &&
                  (call_.inner == 1 ? call_.channels : call_.inner) % kQuad == 0;
    if (check_.device.type == DeviceType::cuda) cuda::gpu(check_.device.index);
  }

  std::size_t workspace_bytes() const { return workspace_.bytes(); }

  void run(const Context& context) {
    check_.workspace(context, workspace_bytes());
    for_each_large([&](const char*, const auto* view, Table& table) {
      if (view == nullptr) return;
      const void* data = staging_.data(view, context);
      table = {const_cast<void*>(data), view->dtype, 0, 1};
    });
    staging_.copy_in(context);
    if (check_.device.type == DeviceType::cpu) {
      cpu::with_isa(cpu::chosen_isa(),
                    [&](auto isa) { run_on_cpu<isa()>(call_, context.threads); });
    } else if constexpr (cuda::kBuilt) {
      run_on_gpu(call_, check_.device.index, context.stream);
    }
    staging_.copy_out(context);
  }

  std::string describe() const {
    return concat(given_.sizes, " ", given_.dtype, " ", given_.device,
                  " copies=", staging_.copies());
  }

 private:
  static const ConstTensorView& given(const FrozenNormForwardArgs& args) { return args.input; }
  static const ConstTensorView& given(const FrozenNormBackwardArgs& args) {
    return args.grad_output;
  }

  /// The dense layout nearest to the output's.
  Dims strides() const {
    const Dims& sizes = given_.sizes;
    check_.view(kForward ? "input" : "grad_output", given_);
    check_.require(sizes.size() >= 2, "the input must have two axes or more, got the shape ",
                   sizes);
    const Dims* own = nullptr;
    if constexpr (kForward) {
      own = &args_.output.strides;
    } else {
      own = &args_.output_strides;
    }
    check_.require(own->size() == sizes.size(), "the output must have a stride per axis, got ",
                   *own);
    return dense_strides(sizes, memory_order(sizes, *own));
  }

  template <class View>
  void check_floating(const char* name, const View& view, const Dims& sizes) const {
    check_.tensor(name, view, sizes, view.dtype);
    check_.mixable(name, view.dtype, given_.dtype);
  }

  template <class Visit>
  void for_each_large(const Visit& visit) {
    if constexpr (kForward) {
      visit("input", &args_.input, call_.input);
      visit("residual", pointer_to(args_.residual), call_.residual);
      visit("output", &args_.output, call_.output);
    } else {
      visit("grad_output", &args_.grad_output, call_.output);
      visit("grad_input", pointer_to(args_.grad_input), call_.input);
      visit("grad_residual", pointer_to(args_.grad_residual), call_.residual);
    }
  }

  void add_others(const FrozenNormForwardArgs& args) {
    const auto table = [&](const char* name, const ConstTensorView& view) {
      check_floating(name, view, {given_.sizes[1]});
      return Table{const_cast<void*>(view.data), view.dtype, 0, view.strides[0]};
    };
    call_.weight = table("weight", args.weight);
    call_.bias = table("bias", args.bias);
    call_.mean = table("mean", args.mean);
    call_.variance = table("variance", args.variance);
  }

  void add_others(const FrozenNormBackwardArgs& args) const {
    check_.require(args.mask || call_.activation == Activation::none,
                   "an activation needs the mask");
  }

  const Args& args_;
  const ConstTensorView& given_;
  Checker check_;
  Staging staging_;
  WorkspaceLayout workspace_;
  Call call_;
};

template <class Args>
void run(const Args& args, const FrozenNormOptions& options, const Context& context) {
  const Trace trace(Prepared<Args>::kOp);
  Prepared prepared(args, options);
  trace.run([&] { prepared.run(context); }, [&] { return prepared.describe(); });
}

}  // namespace
}  // namespace frozen

std::size_t frozen_norm_workspace(const FrozenNormForwardArgs& args,
                                  const FrozenNormOptions& options) {
  return frozen::Prepared(args, options).workspace_bytes();
}

void frozen_norm(const FrozenNormForwardArgs& args, const FrozenNormOptions& options,
                 const Context& context) {
  frozen::run(args, options, context);
}

std::size_t frozen_norm_workspace(const FrozenNormBackwardArgs& args,
                                  const FrozenNormOptions& options) {
  return frozen::Prepared(args, options).workspace_bytes();
}

void frozen_norm(const FrozenNormBackwardArgs& args, const FrozenNormOptions& options,
                 const Context& context) {
  frozen::run(args, options, context);
}

}  // namespace ridgeline
