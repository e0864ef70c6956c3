// Each call is some of an ordinary norm's stages, and a step of `ranks.h` before or after them.
#include "ridgeline/sync_norm.h"

#include "core/trace.h"
#include "norm/each.h"
#include "norm/prepared.h"
#include "norm/ranks.h"
#include "norm/validate.h"

namespace ridgeline {
namespace norm {
namespace {

enum Row : std::uint8_t { kCount, kFirst, kSecond, kRows };

// By rank and channel.
TensorView row_of(const TensorView& shares, Row row) {
  const int64_t offset = shares.data != nullptr ? row * shares.strides[1] : 0;
  return {static_cast<std::byte*>(shares.data) + offset * element_bytes(shares.dtype),
          shares.dtype,
          {shares.sizes[0], shares.sizes[2]},
          {shares.strides[0], shares.strides[2]},
          shares.device};
}

// As a parameter's gradient is shaped.
TensorView own_row_of(const TensorView& shares, Row row) {
  TensorView view = row_of(shares, row);
  view.sizes.erase(view.sizes.begin());
  view.strides.erase(view.strides.begin());
  return view;
}

template <class Args>
Description validate_call(const Checker& check, const Args& args, const NormOptions& options,
                          const Exchange& exchange) {
  constexpr bool kBackward = Prepared<Args>::kBackward;
  check.require(options.kind == NormKind::batch && options.use_input_stats,
                "options must be those of batch norm in training");
  check.require(exchange.stage <= SyncStage::finish, "stage is unknown, got ",
                static_cast<int>(exchange.stage));
  check.require(!args.input_bias, "input_bias must be absent");
  const bool finishes = exchange.stage == SyncStage::finish;
  Description description = kBackward || finishes
                                ? validate(check, args, options, Batch::part)
                                : validate(check, args.input, options, Batch::part);
  if (args.valid) validate_mask(check, *args.valid, args.input.sizes);
  if constexpr (kBackward) {
    check.require(!args.grad_input_bias, "grad_input_bias must be absent");
  } else {
    check.require(!finishes || args.mean, "mean and variance must be given");
  }
  const Dims& sizes = exchange.shares.sizes;
  const int64_t ranks = finishes && !sizes.empty() ? std::max<int64_t>(sizes[0], 1) : 1;
  check.tensor("shares", exchange.shares, {ranks, kRows, args.input.sizes[1]},
               wide_dtype(args.input.dtype));
  return description;
}

// What the ordinary stages get to see.
NormForwardArgs for_stage(const NormForwardArgs& args, const Exchange& exchange) {
  if (exchange.stage == SyncStage::finish) return args;
  return {.input = args.input,
          .mean = row_of(exchange.shares, kFirst),
          .variance = row_of(exchange.shares, kSecond),
          .valid = args.valid,
          .count = row_of(exchange.shares, kCount)};
}

NormBackwardArgs for_stage(NormBackwardArgs args, const Exchange& exchange) {
  if (exchange.stage == SyncStage::finish) {
    args.grad_weight = args.grad_bias = args.grad_slope = std::nullopt;
  } else {
    args.grad_input = args.grad_residual = std::nullopt;
    args.grad_bias = own_row_of(exchange.shares, kFirst);
    args.grad_weight = own_row_of(exchange.shares, kSecond);
  }
  return args;
}

template <class Args>
class SyncCall {
 public:
  static constexpr bool kBackward = Prepared<Args>::kBackward;
  static constexpr const char* kOp = kBackward ? "sync_norm_backward" : "sync_norm";

  SyncCall(const Args& args, const NormOptions& options, const Exchange& exchange)
      : args_(args),
        exchange_(exchange),
        check_{kOp, args.input.device},
        description_(validate_call(check_, args, options, exchange)),
        staged_(for_stage(args, exchange)),
        // NOLINTNEXTLINE(clang-analyzer-optin.*): it loses track of a constructor this large
        prepared_(check_, description_, staged_, options, Scaling::deviation,
                  exchange.stage == SyncStage::share ? Work::sums : Work::apply) {}

  // `prepared_` points at the other members.
  SyncCall(const SyncCall&) = delete;
  SyncCall& operator=(const SyncCall&) = delete;

  const Prepared<Args>& prepared() const { return prepared_; }

  void run(const Context& context) const {
    prepared_.check(context);
    if (args_.input.dtype == DType::float64) return run_in<double>(context);
    run_in<float>(context);
  }

 private:
  template <class A>
  void run_in(const Context& context) const {
    const TensorView& view = exchange_.shares;
    const Shares shares{view.sizes[0], table_of(row_of(view, kCount)),
                        table_of(row_of(view, kFirst)), table_of(row_of(view, kSecond))};
    if (exchange_.stage == SyncStage::finish) {
      using Join = std::conditional_t<kBackward, JoinBackward<A>, JoinForward<A>>;
      for_each_index(Join{shares, {prepared_.call(context)}}, channels(), check_.device, context);
      return prepared_.run(context);
    }
    prepared_.run(context);
    if constexpr (kBackward) {
      const Offer<A> offer{shares, description_.problem.size() / std::max<int64_t>(channels(), 1),
                           table_of(args_.grad_bias), table_of(args_.grad_weight)};
      for_each_index(offer, channels(), check_.device, context);
    }
  }

  int64_t channels() const { return description_.problem.channels; }

  const Args& args_;
  const Exchange& exchange_;
  Checker check_;
  Description description_;
  Args staged_;
  Prepared<Args> prepared_;
};

template <class Args>
void run(const Args& args, const NormOptions& options, const Exchange& exchange,
         const Context& context) {
  const Trace trace(SyncCall<Args>::kOp);
  const SyncCall call(args, options, exchange);
  trace.run([&] { call.run(context); }, [&] { return call.prepared().describe(context); });
}

}  // namespace
}  // namespace norm

std::size_t sync_norm_workspace(const NormForwardArgs& args, const NormOptions& options,
                                const Exchange& exchange) {
  return norm::SyncCall(args, options, exchange).prepared().workspace_bytes();
}

void sync_norm(const NormForwardArgs& args, const NormOptions& options, const Exchange& exchange,
               const Context& context) {
  norm::run(args, options, exchange, context);
}

std::size_t sync_norm_workspace(const NormBackwardArgs& args, const NormOptions& options,
                                const Exchange& exchange) {
  return norm::SyncCall(args, options, exchange).prepared().workspace_bytes();
}

void sync_norm(const NormBackwardArgs& args, const NormOptions& options, const Exchange& exchange,
               const Context& context) {
  norm::run(args, options, exchange, context);
}

}  // namespace ridgeline
