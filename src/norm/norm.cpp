#include "ridgeline/norm.h"

#include "core/activation.h"
#include "core/trace.h"
#include "norm/prepared.h"
#include "norm/validate.h"

namespace ridgeline {
namespace norm {
namespace {

template <class Args>
Prepared<Args> prepare(const Args& args, const NormOptions& options) {
  const Checker check{op_name(options.kind, Prepared<Args>::kBackward), args.input.device};
  return {check, validate(check, args, options), args, options, Scaling::deviation};
}

template <class Args>
void run(const Args& args, const NormOptions& options, const Context& context) {
  const Trace trace(op_name(options.kind, Prepared<Args>::kBackward));
  const auto prepared = prepare(args, options);
  trace.run([&] { prepared.run(context); }, [&] { return prepared.describe(context); });
}

}  // namespace
}  // namespace norm

NormSavedState norm_saved_state(const ConstTensorView& input, bool has_residual,
                                const NormOptions& options) {
  const Checker check{norm::op_name(options.kind, false), input.device};
  const norm::Problem problem = norm::validate(check, input, options, norm::Batch::part).problem;
  const bool masked = has_residual && is_gate(options.activation);
  return {{problem.samples, problem.groups},
          wide_dtype(input.dtype),
          masked ? std::optional(norm::mask_bytes(problem.size(), input.dtype)) : std::nullopt};
}

std::size_t norm_forward_workspace(const NormForwardArgs& args, const NormOptions& options) {
  return norm::prepare(args, options).workspace_bytes();
}

void norm_forward(const NormForwardArgs& args, const NormOptions& options, const Context& context) {
  norm::run(args, options, context);
}

std::size_t norm_backward_workspace(const NormBackwardArgs& args, const NormOptions& options) {
  return norm::prepare(args, options).workspace_bytes();
}

void norm_backward(const NormBackwardArgs& args, const NormOptions& options,
                   const Context& context) {
  norm::run(args, options, context);
}

}  // namespace ridgeline
