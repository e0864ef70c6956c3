#include "frozen_norm_call.h"

#include "direct.h"

namespace ridgeline::pytorch::frozen {
namespace {

using python::get;
using python::item;
using python::to_integer;

AutogradFunction function;

// What `try_call` has computed, on its way into the autograd function.
struct Done {
  const FrozenNormOptions& options;
  PyObject* results;
};

// Null if Python must compute them.
Ref try_gradients(PyObject* ctx, PyObject* grad, const Ref& saved) {
  if (!is_plain_backward() || !is_plain_gradient(grad)) return {};
  const BorrowedTensors tensors{
      std::array{Ref::to(grad), Ref::to(item(saved, 0)), Ref::to(item(saved, 1))}};
  if (!tensors) return {};
  const Ref scalars = get(ctx, "scalars"_name), codes = get(ctx, "dtypes"_name);
  const Ref needs = get(ctx, "needs_input_grad"_name);
  const Dims strides = to_dims(item(scalars, 0));
  const FrozenNormOptions options{0, static_cast<Activation>(to_integer(item(scalars, 1))),
                                  python::to_real(item(scalars, 2))};
  std::array<std::optional<DType>, kVarying> dtypes;
  for (int i = 0; i < kVarying; ++i) {
    if (item(needs, i) == Py_True) dtypes[i] = static_cast<DType>(to_integer(item(codes, i)));
  }
  const auto found = attempt([&] {
    return backward(required((*tensors)[0]), required((*tensors)[1]), (*tensors)[2], strides,
                    options, dtypes);
  });
  if (!found) return {};
  const Ref gradients = from_tensors(*found);
  python::checked(PyList_Append(gradients.get(), Py_None));  // for the `Done`
  return Ref(PyList_AsTuple(gradients.get()));
}

// A method of the node, which is also the context.
Ref differentiate(PyObject* ctx, Arguments arguments) {
  const Ref saved = get(ctx, "saved_tensors"_name);  // a checkpoint allows one read
  const Ref gradients = try_gradients(ctx, arguments[0], saved);
  return gradients ? gradients : python::call(function.gradients, ctx, arguments[0], saved);
}

}  // namespace

Ref try_call(const std::array<Ref, kOperands>& operands, const FrozenNormOptions& options,
             DType out_dtype) {
  const BorrowedTensors tensors(operands);
  if (is_observed() || !tensors) return {};
  const bool saves = needs_grad(std::span(operands).first(kVarying));
  const auto computed = attempt([&] { return forward(*tensors, options, out_dtype, saves); });
  if (!computed) return {};
  const Ref list = from_tensors(std::span(*computed).first(saves ? computed->size() : 1));
  if (!saves) return Ref::to(PyList_GetItem(list.get(), 0));
  Done done{options, list.get()};
  return python::call(function.apply, operands[kInput], operands[kResidual],
                      Ref(PyCapsule_New(&done, nullptr, nullptr)));
}

// The kernel has run already, so this only saves what `forward` in Python does.
Ref save(PyObject* /*self*/, Arguments arguments) {
  PyObject* ctx = arguments.front();
  const Done& done = python::unbox<Done>(arguments.back());
  const auto result = [&](int index) { return PyList_GetItem(done.results, index); };
  const auto code = [&](Operand operand) {
    PyObject* tensor = arguments[1 + operand];
    return tensor != Py_None ? dtype_code_of(Ref::to(tensor)) : python::none();
  };
  save_for_backward(ctx, python::pack(result(1), result(2)));
  python::set(ctx, "scalars"_name,
              python::pack(python::call_method(result(0), "stride"_name),
                           from_enum(done.options.activation),
                           python::from_real(done.options.negative_slope)));
  python::set(ctx, "dtypes"_name, python::pack(code(kInput), code(kResidual)));
  return Ref::to(result(0));
}

Ref bind_autograd(PyObject* /*self*/, Arguments arguments) {
  static PyMethodDef backward = python::function<differentiate, 1>("apply");
  function.bind(arguments, backward);
  return python::none();
}

}  // namespace ridgeline::pytorch::frozen
