// torch.ops.ridgeline.*: the norms. Autograd and shape functions are in Python.
#include <torch/csrc/stable/library.h>

#include <string>

#include "norm.h"
#include "stack.h"

namespace ridgeline::pytorch {
namespace {

// In the groups that the schemas are made of.
class NormStack : public Stack {
 public:
  using Stack::Stack;

  Operands take_operands() { return take_tensors<kOperands>(); }
  Running take_statistics() { return {take_optional(true), take_optional(true)}; }
  Keep take_save() { return take<bool>() ? Keep::output_and_saved : Keep::output; }

  NormOptions take_options(double momentum = 0) {
    return {.kind = static_cast<NormKind>(take<int64_t>()),
            .num_groups = take<int64_t>(),
            .use_input_stats = take<bool>(),
            .momentum = momentum,
            .eps = take<double>(),
            .activation = static_cast<Activation>(take<int64_t>()),
            .negative_slope = take<double>()};
  }
};

// With no momentum and no counter, nothing is written to the arguments.
void norm(NormStack& stack, const Exchange* /*exchange*/) {
  const Operands operands = stack.take_operands();
  const Running running = stack.take_statistics();
  const NormOptions options = stack.take_options();
  const Keep keep = stack.take_save();
  stack.give(forward(operands, running, options, keep, stack.take_optional()));
}

void norm_tracking(NormStack& stack, const Exchange* exchange) {
  const Operands operands = stack.take_operands();
  Running running = stack.take_statistics();
  running[kBatches] = stack.take_optional(true);
  const NormOptions options = stack.take_options(stack.take<double>());
  const Keep keep = stack.take_save();
  stack.give(forward(operands, running, options, keep, stack.take_optional(), exchange));
}

void check_norm(NormStack& stack, const Exchange* /*exchange*/) {
  const Operands operands = stack.take_operands();
  const Running running = stack.take_statistics();
  const NormOptions options = stack.take_options();
  check_forward(operands, running, options, stack.take_optional());
}

void norm_grad(NormStack& stack, const Exchange* exchange) {
  const TensorRef grad_output = stack.take_tensor();
  const Operands operands = stack.take_operands();
  Saved saved{stack.take_tensor(), stack.take_optional()};
  const NormOptions options = stack.take_options();
  const auto wanted = stack.take<int64_t>();
  saved.valid = stack.take_optional();
  stack.give(backward(grad_output, operands, saved, options, wanted, exchange));
}

using Op = void (*)(NormStack&, const Exchange*);

template <Op op>
void whole(StableIValue* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  NormStack stack(values);
  op(stack, nullptr);
}

// A stage of synchronised batch norm has two more arguments in front.
template <Op op>
void stage(StableIValue* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  NormStack stack(values);
  const auto shares = stack.take<Tensor>();
  const Exchange exchange{stack.take<bool>() ? SyncStage::finish : SyncStage::share,
                          Viewer{"sync_norm"}.write("shares", shares)};
  op(stack, &exchange);
}

void implement_norm_ops(torch::stable::detail::StableLibrary& library) {
  library.impl("norm", whole<norm>);
  library.impl("norm_tracking", whole<norm_tracking>);
  library.impl("check_norm", whole<check_norm>);
  library.impl("norm_grad", whole<norm_grad>);
  implement<share_statistics>(library, "sync_norm_share");
  library.impl("sync_norm_finish", stage<norm_tracking>);
  library.impl("sync_norm_grad", stage<norm_grad>);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(ridgeline, library) {
  std::string operands;
  for (const std::string name : kOperandNames) {
    operands += (operands.empty() ? "Tensor " : "Tensor? ") + name + ", ";
  }
  const std::string running = "Tensor? running_mean, Tensor? running_var, ";
  const std::string options =
      "int kind, int groups, bool use_input_stats, float eps, int activation, float negative_slope";
  // Last and optional, since exported programs may leave it out.
  const std::string valid = ", Tensor? valid=None) -> ";
  const std::string tracking = operands + "Tensor(a!)? running_mean, Tensor(b!)? running_var, " +
                               "Tensor(c!)? num_batches_tracked, float momentum, " + options +
                               ", bool save" + valid + "Tensor[]";
  const std::string grad = "Tensor grad_output, " + operands + "Tensor statistics, Tensor? mask, " +
                           options + ", int wanted" + valid + "Tensor[]";
  for (const std::string& schema : {
           "norm(" + operands + running + options + ", bool save" + valid + "Tensor[]",
           "norm_tracking(" + tracking,
           "check_norm(" + operands + running + options + valid + "()",
           "norm_grad(" + grad,
           "sync_norm_share(Tensor input" + valid + "Tensor",
           "sync_norm_finish(Tensor shares, bool finish, " + tracking,
           "sync_norm_grad(Tensor(a!) shares, bool finish, " + grad,
       }) {
    library.def(schema.c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(ridgeline, CPU, library) { implement_norm_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(ridgeline, CUDA, library) { implement_norm_ops(library); }

}  // namespace ridgeline::pytorch
