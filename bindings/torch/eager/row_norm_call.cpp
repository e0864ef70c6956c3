#include "row_norm_call.h"

#include "direct.h"

namespace ridgeline::pytorch::rows {
namespace {

using python::from_integer;
using python::from_real;
using python::get;
using python::item;

AutogradFunction function;

// What `try_call` has computed, on its way into the autograd function.
struct Done {
  const Objects& operands;
  const Options& options;
  PyObject* results;
};

Ref from_options(const Options& options) {
  const RowNormOptions& norm = options.norm;
  return python::pack(
      from_enum(norm.kind), from_integer(norm.first_axis), from_integer(norm.axis_count),
      from_real(norm.eps), from_real(norm.min_deviation), from_real(norm.weight_offset),
      from_real(norm.scale_offset), from_enum(norm.activation), from_real(norm.negative_slope),
      from_enum(options.out_dtype), python::from_bool(options.contiguous),
      python::from_bool(options.returns_sum));
}

// Null if Python must compute them.
Ref try_gradients(PyObject* ctx, PyObject* grad, PyObject* grad_sum, const Ref& saved) {
  if (!is_plain_backward() || !is_plain_gradient(grad) ||
      (grad_sum != Py_None && !is_plain_gradient(grad_sum))) {
    return {};
  }
  const BorrowedTensors operands(first_items<kOperands>(saved.get()));
  const BorrowedTensors others{
      std::array{Ref::to(grad), Ref::to(grad_sum), Ref::to(item(saved, kOperands))}};
  if (!operands || !others) return {};

  const RowNormOptions options = to_options(get(ctx, "options"_name).get()).norm;
  std::optional<Terms> terms;
  if (const Ref codes = get(ctx, "term_dtypes"_name); python::length(codes) > 0) {
    terms = {static_cast<DType>(python::to_integer(item(codes, 0))),
             static_cast<DType>(python::to_integer(item(codes, 1)))};
  }
  const Ref needs = get(ctx, "needs_input_grad"_name);
  std::bitset<kOperands> wanted;
  for (int i = 0; i < kOperands; ++i) wanted[i] = item(needs, i) == Py_True;
  const bool shared = wanted[kInput] && wanted[kAdd] && terms && terms->input == terms->add;
  if (shared) wanted.reset(kAdd);

  const auto found = attempt([&] {
    return backward(required((*others)[0]), (*others)[1], *operands, required((*others)[2]),
                    options, terms, wanted);
  });
  if (!found) return {};
  const Ref gradients = from_tensors(*found);
  if (shared) {
    PyList_SetItem(gradients.get(), kAdd, Py_NewRef(PyList_GetItem(gradients.get(), kInput)));
  }
  python::checked(PyList_Append(gradients.get(), Py_None));  // for the `Done`
  return Ref(PyList_AsTuple(gradients.get()));
}

// A method of the node, which is also the context.
Ref differentiate(PyObject* ctx, Arguments arguments) {
  PyObject* grad_sum = arguments.size() > 1 ? arguments[1] : Py_None;
  const Ref saved = get(ctx, "saved_tensors"_name);  // a checkpoint allows one read
  const Ref gradients = try_gradients(ctx, arguments[0], grad_sum, saved);
  return gradients ? gradients
                   : python::call(function.gradients, ctx, arguments[0], grad_sum, saved);
}

}  // namespace

Options to_options(PyObject* tuple) {
  Py_ssize_t next = 0;
  return read_options([&] { return python::to_integer(item(tuple, next++)); },
                      [&] { return python::to_real(item(tuple, next++)); },
                      [&] { return python::is_true(item(tuple, next++)); });
}

std::pair<Ref, Ref> try_call(const Objects& operands, const Options& options) {
  const BorrowedTensors tensors(operands);
  if (is_observed() || !tensors) return {};
  const bool saves = needs_grad(operands);
  const auto computed = attempt([&] { return forward(*tensors, options, saves); });
  if (!computed) return {};
  const Ref list = from_tensors(*computed);
  if (saves) {
    Done done{operands, options, list.get()};
    const Ref capsule(PyCapsule_New(&done, nullptr, nullptr));
    const Ref results = std::apply(
        [&](const auto&... each) { return python::call(function.apply, each..., capsule); },
        operands);
    if (!PyTuple_Check(results.get())) return {results, python::none()};
    return {Ref::to(item(results, kOutput)), Ref::to(item(results, kSum))};
  }
  return {Ref::to(PyList_GetItem(list.get(), kOutput)), Ref::to(PyList_GetItem(list.get(), kSum))};
}

Ref run(PyObject* /*self*/, Arguments arguments) {
  const Objects operands = first_items<kOperands>(arguments[0]);
  const auto is_usual = [](const Ref& each) {
    return each.get() == Py_None || is_dense_tensor(each.get());
  };
  if (!std::ranges::all_of(operands, is_usual) || is_jit_tracing() ||
      is_tracing_before_dispatch()) {
    return python::none();
  }
  const auto [output, sum] = try_call(operands, to_options(arguments[1]));
  return output ? python::pack(output, sum) : python::none();
}

// The kernel has run already, so this only saves what `_save` in Python does.
Ref save(PyObject* /*self*/, Arguments arguments) {
  PyObject* ctx = arguments.front();
  const Done& done = python::unbox<Done>(arguments.back());
  const auto result = [&](Result which) { return Ref::to(PyList_GetItem(done.results, which)); };
  Objects operands = done.operands;
  const Ref sum = result(kSum);
  Ref term_dtypes(PyTuple_New(0));
  if (sum.get() != Py_None) {
    const Operand last = operands[kAdd].get() != Py_None ? kAdd : kInput;
    term_dtypes = python::pack(dtype_code_of(operands[kInput]), dtype_code_of(operands[last]));
    allow_absent_gradients(ctx);
    const Ref needs = get(ctx, "needs_input_grad"_name);
    const auto varies = [&](Operand term) { return item(needs, term) == Py_True; };
    if (!varies(kInput) && !varies(kInputBias) && !varies(kAdd))
      mark_non_differentiable(ctx, sum.get());
    operands[kInput] = sum;
    operands[kAdd] = python::none();
  }
  if (done.options.norm.activation == Activation::none && operands[kScale].get() != Py_None &&
      operands[kShift].get() != Py_None &&
      python::equal(dtype_code_of(operands[kScale]), dtype_code_of(operands[kShift]))) {
    operands[kShift] = operands[kScale];
  }
  python::set(ctx, "options"_name, from_options(done.options));
  python::set(ctx, "term_dtypes"_name, term_dtypes);
  save_for_backward(
      ctx,
      std::apply([&](const auto&... each) { return python::pack(each..., result(kStatistics)); },
                 operands));
  return sum.get() != Py_None ? python::pack(result(kOutput), sum) : result(kOutput);
}

Ref bind_autograd(PyObject* /*self*/, Arguments arguments) {
  static PyMethodDef backward = python::function<differentiate, 1>("apply");
  function.bind(arguments, backward);
  return python::none();
}

}  // namespace ridgeline::pytorch::rows
