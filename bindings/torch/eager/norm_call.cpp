#include "norm_call.h"

#include "direct.h"

namespace ridgeline::pytorch {
namespace {

using python::call;
using python::get;
using python::is_true;
using python::item;

AutogradFunction norm_function;

// What `try_norm` has computed, on its way into the autograd function.
struct Results {
  const NormCall& call;
  PyObject *output, *statistics, *mask;
};

NormOptions to_options(PyObject* tuple) {
  return {.kind = static_cast<NormKind>(python::to_integer(item(tuple, 0))),
          .num_groups = python::to_integer(item(tuple, 1)),
          .use_input_stats = is_true(item(tuple, 2)),
          .eps = python::to_real(item(tuple, 3)),
          .activation = static_cast<Activation>(python::to_integer(item(tuple, 4))),
          .negative_slope = python::to_real(item(tuple, 5))};
}

Ref from_options(const NormOptions& options) {
  return python::pack(python::from_integer(static_cast<int>(options.kind)),
                      python::from_integer(options.num_groups),
                      python::from_bool(options.use_input_stats), python::from_real(options.eps),
                      python::from_integer(static_cast<int>(options.activation)),
                      python::from_real(options.negative_slope));
}

// As `mark_written` in _norm/running.py.
void mark_running_written(const NormCall& call) {
  const auto& running = call.running;
  if (!call.options.use_input_stats || running[kMean].get() == Py_None) return;
  if (call.options.kind != NormKind::batch) {
    mark_written(python::pack(running[kMean], running[kVariance]));
  } else if (running[kBatches].get() != Py_None) {
    mark_written(python::pack(running[kBatches]));
  }
}

// Null if Python must compute them.
Ref try_gradients(PyObject* ctx, PyObject* grad, const Ref& saved_tensors) {
  if (!is_plain_backward() || !is_plain_gradient(grad)) return {};
  const BorrowedTensors operands(first_items<kOperands>(saved_tensors.get()));
  const BorrowedTensors others{std::array{Ref::to(grad), Ref::to(item(saved_tensors, kOperands)),
                                          Ref::to(item(saved_tensors, kOperands + 1))}};
  const MaybeRef& grad_output = (*others)[0];
  const Saved saved{(*others)[1], (*others)[2]};
  if (!operands || !others || !grad_output) return {};
  if (saved.mask && !python::equal(python::call_method(item(saved_tensors, kInput), "stride"_name),
                                   get(ctx, "strides"_name))) {
    return {};
  }

  const NormOptions options = to_options(get(ctx, "options"_name).get());
  const Ref needs = get(ctx, "needs_input_grad"_name);
  std::bitset<kOperands> wanted;
  for (int i = 0; i < kOperands; ++i) wanted[i] = item(needs, i) == Py_True;
  const bool passes_grad_on = wanted[kResidual] && options.activation == Activation::none;
  if (passes_grad_on) wanted.reset(kResidual);

  const auto found =
      attempt([&] { return backward(*grad_output, *operands, saved, options, wanted); });
  if (!found) return {};
  const Ref gradients = from_tensors(*found);
  if (passes_grad_on) PyList_SetItem(gradients.get(), kResidual, Ref::to(grad).release());
  python::checked(PyList_Append(gradients.get(), Py_None));  // for the `Results`
  return Ref(PyList_AsTuple(gradients.get()));
}

// A method of the node, which is also the context.
Ref norm_backward(PyObject* ctx, Arguments arguments) {
  const Ref saved = get(ctx, "saved_tensors"_name);  // a checkpoint allows one read
  const Ref gradients = try_gradients(ctx, arguments[0], saved);
  return gradients ? gradients : call(norm_function.gradients, ctx, arguments[0], saved);
}

}  // namespace

Ref try_norm(const NormCall& call) {
  const BorrowedTensors operands(call.operands);
  const BorrowedTensors running(call.running);
  if (is_observed() || !operands || !running || ((*running)[kBatches] && !(*running)[kMean])) {
    return {};
  }
  const bool save = needs_grad(call.operands);
  const Keep keep = save ? Keep::output_and_saved : call.owns_input ? Keep::in_place : Keep::output;
  const auto done = attempt([&] { return forward(*operands, *running, call.options, keep); });
  if (!done) return {};
  mark_running_written(call);
  if (keep == Keep::in_place) return call.operands[kInput];

  const Ref list = from_tensors(std::span(*done).first(save ? done->size() : 1));
  PyObject* output = PyList_GetItem(list.get(), 0);
  if (!save) return Ref::to(output);
  Results results{call, output, PyList_GetItem(list.get(), 1), PyList_GetItem(list.get(), 2)};
  const Ref capsule(PyCapsule_New(&results, nullptr, nullptr));
  return std::apply(
      [&](const auto&... each) { return python::call(norm_function.apply, each..., capsule); },
      call.operands);
}

Ref run_norm(PyObject* /*self*/, Arguments arguments) {
  NormCall call{first_items<kOperands>(arguments[0]), first_items<kTracked>(arguments[1]), {}};
  try {
    call.options = to_options(arguments[2]);
    call.options.momentum = python::to_real(item(arguments[1], kTracked));
  } catch (const python::Raised&) {  // no number: a cumulative average, or a mistake
    PyErr_Clear();
    return python::none();
  }
  const Ref& residual = call.operands[kResidual];
  const bool usual = is_dense_tensor(call.operands[kInput].get()) &&
                     (residual.get() == Py_None || is_dense_tensor(residual.get())) &&
                     !is_jit_tracing() && !is_tracing_before_dispatch();
  const Ref output = usual ? try_norm(call) : Ref();
  return output ? output : python::none();
}

// The kernel has run already, so this only saves what `save_for_backward` in Python does.
Ref norm_forward(PyObject* /*self*/, Arguments arguments) {
  PyObject* ctx = arguments.front();
  const Results& results = python::unbox<Results>(arguments.back());
  auto operands = results.call.operands;
  const NormOptions& options = results.call.options;
  const bool masked = results.mask != Py_None;
  python::set(ctx, "options"_name, from_options(options));
  if (masked)
    python::set(ctx, "strides"_name, python::call_method(operands[kInput], "stride"_name));
  if (masked || options.activation == Activation::none) operands[kResidual] = python::none();
  const auto with_results = [&](const auto&... each) {
    return python::pack(each..., results.statistics, results.mask);
  };
  save_for_backward(ctx, std::apply(with_results, operands));
  return Ref::to(results.output);
}

Ref bind_autograd(PyObject* /*self*/, Arguments arguments) {
  static PyMethodDef backward = python::function<norm_backward, 1>("apply");
  norm_function.bind(arguments, backward);
  return python::none();
}

}  // namespace ridgeline::pytorch
