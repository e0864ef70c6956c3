// torch.ops.ridgeline.*: the norms. Autograd and shape functions are in Python.
#include <torch/csrc/stable/library.h>

#include <string>

#include "norm.h"
#include "realign.h"

namespace ridgeline::pytorch {
namespace {

// Reads an op's arguments off the dispatcher's stack, in the groups that the schemas are made of.
class Stack {
 public:
  explicit Stack(StableIValue* values) : values_(values), next_(values) {}

  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*next_++);
  }

  TensorRef take_tensor() { return kept_.emplace_back(realigned(take<Tensor>())); }

  MaybeRef take_optional(bool written = false) {
    const auto tensor = take<MaybeTensor>();
    if (!tensor) return {};
    const Tensor& aligned = kept_.emplace_back(realigned(*tensor));
    if (written) written_.emplace_back(*tensor, aligned);
    return aligned;
  }

  Operands take_operands() {
    Operands operands{take_tensor()};
    for (int i = kInput + 1; i < kOperands; ++i) operands[i] = take_optional();
    return operands;
  }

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

  /// Returns those that are present, as a list.
  void give(std::span<const MaybeTensor> results) {
    for (const auto& [original, aligned] : written_) write_back(original, aligned);
    std::vector<Tensor> list;
    for (const MaybeTensor& result : results) {
      if (result) list.push_back(*result);
    }
    values_[0] = torch::stable::detail::from(list);
  }

 private:
  StableIValue* values_;
  StableIValue* next_;
  std::vector<Tensor> kept_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

// With no momentum and no counter, nothing is written to the arguments.
void norm(Stack& stack, const Exchange* /*exchange*/) {
  const Operands operands = stack.take_operands();
  const Running running = stack.take_statistics();
  const NormOptions options = stack.take_options();
  stack.give(forward(operands, running, options, stack.take_save()));
}

void norm_tracking(Stack& stack, const Exchange* exchange) {
  const Operands operands = stack.take_operands();
  Running running = stack.take_statistics();
  running[kBatches] = stack.take_optional(true);
  const NormOptions options = stack.take_options(stack.take<double>());
  stack.give(forward(operands, running, options, stack.take_save(), exchange));
}

void check_norm(Stack& stack, const Exchange* /*exchange*/) {
  const Operands operands = stack.take_operands();
  const Running running = stack.take_statistics();
  check_forward(operands, running, stack.take_options());
}

void norm_grad(Stack& stack, const Exchange* exchange) {
  const TensorRef grad_output = stack.take_tensor();
  const Operands operands = stack.take_operands();
  const Saved saved{stack.take_tensor(), stack.take_optional()};
  const NormOptions options = stack.take_options();
  stack.give(backward(grad_output, operands, saved, options, stack.take<int64_t>(), exchange));
}

using Op = void (*)(Stack&, const Exchange*);

template <Op op>
void whole(StableIValue* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  Stack stack(values);
  op(stack, nullptr);
}

// A stage of synchronised batch norm has two more arguments in front.
template <Op op>
void stage(StableIValue* values, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  Stack stack(values);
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
  const std::string tracking = operands + "Tensor(a!)? running_mean, Tensor(b!)? running_var, " +
                               "Tensor(c!)? num_batches_tracked, float momentum, " + options +
                               ", bool save) -> Tensor[]";
  const std::string grad = "Tensor grad_output, " + operands + "Tensor statistics, Tensor? mask, " +
                           options + ", int wanted) -> Tensor[]";
  for (const std::string& schema : {
           "norm(" + operands + running + options + ", bool save) -> Tensor[]",
           "norm_tracking(" + tracking,
           "check_norm(" + operands + running + options + ") -> ()",
           "norm_grad(" + grad,
           std::string("sync_norm_share(Tensor input) -> Tensor"),
           "sync_norm_finish(Tensor shares, bool finish, " + tracking,
           "sync_norm_grad(Tensor(a!) shares, bool finish, " + grad,
       }) {
    library.def(schema.c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(ridgeline, CPU, library) { implement_norm_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(ridgeline, CUDA, library) { implement_norm_ops(library); }

}  // namespace ridgeline::pytorch
