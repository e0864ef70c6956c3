#include "pending.h"

#include "layer.h"

namespace ridgeline::pytorch {
namespace {

using python::call_method;
using python::get;
using python::set;

const PythonSide* bound = nullptr;

Ref to_python(const Fusion& fusion) {
  return call_method(bound->pending, "Activation"_name,
                     python::from_integer(static_cast<int>(fusion.activation)),
                     python::from_real(fusion.negative_slope), fusion.slope);
}

}  // namespace

Ref bind_chain(PyObject* /*self*/, Arguments arguments) {
  bound = new PythonSide{Ref::to(arguments[0]), Ref::to(arguments[1]), Ref::to(arguments[2]),
                         get(arguments[1], "Pending"_name)};
  return python::none();
}

const PythonSide& python_side() { return *bound; }

Ref current(Ref value) {
  if (!is_pending(value)) return value;
  Ref result = get(value, "result"_name);
  return result.get() == Py_None ? value : result;
}

Ref Waiting::reason(PyObject* name, PyObject* subject) const {
  return python::pack(place_, get(bound->pending, name), subject);
}

Ref Waiting::add(const Ref& input, PyObject* input_bias) const {
  Ref work(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(bound->pending_class.get()), 0));
  set(work, "input"_name, input);
  set(work, "input_bias"_name, input_bias);
  for (PyObject* field : {"layer"_name, "rule"_name, "residual"_name, "result"_name}) {
    set(work, field, Py_None);
  }
  python::checked(PyList_Append(list_, work.get()));
  return work;
}

Ref Waiting::finish(const Ref& work, const Ref& reason, const Fusion& fusion) const {
  python::checked(PySequence_DelItem(list_, PySequence_Index(list_, work.get())));
  if (const Ref layer = get(work, "layer"_name); layer.get() != Py_None) {
    const LayerInputs inputs{get(work, "input"_name), get(work, "input_bias"_name),
                             get(work, "residual"_name)};
    const Rule rule{get(work, "rule"_name), Role::norm};
    if (Ref output = try_layer(Module(layer.get()), rule, inputs, fusion, reason.get())) {
      for (PyObject* field : {"input"_name, "input_bias"_name, "residual"_name}) {
        set(work, field, Py_None);
      }
      return output;
    }
  }
  return call_method(bound->pending, "finish"_name, list_, work, reason, to_python(fusion));
}

Ref Waiting::result_of(const Ref& value, const Ref& reason) const {
  Ref result = current(value);
  if (!is_pending(result)) return result;
  result = finish(value, reason, {});
  set(value, "result"_name, result);
  return result;
}

void Waiting::finish_all(PyObject* reason_name) const {
  while (size() > 0) result_of(Ref::to(PyList_GetItem(list_, 0)), reason(reason_name));
}

Ref Waiting::settle(const Ref& value) const {
  return is_pending(value) ? result_of(value, reason("NEEDED"_name)) : value;
}

Ref Waiting::activate(const Ref& work, const Fusion& fusion) const {
  const bool gate =
      fusion.activation == Activation::relu || fusion.activation == Activation::leaky_relu;
  if (!gate && (fusion.slope.get() != Py_None || get(work, "residual"_name).get() != Py_None)) {
    const Ref obstacle = call_method(bound->pending, "obstacle_to"_name, work, to_python(fusion));
    if (obstacle.get() != Py_None) {
      result_of(work, python::pack(place_, obstacle, ""_name));
      return work;
    }
  }
  return finish(work, python::none(), fusion);
}

bool Waiting::absorb(const Ref& work, const Ref& term) const {
  const Ref input = get(work, "input"_name);
  if (size() != 1 || get(work, "residual"_name).get() != Py_None || !is_dense_tensor(term.get()) ||
      !is_plain_tensor(input.get())) {
    return false;
  }
  // With these strides it is as large as the input, and so no view of the running statistics.
  const Ref strides = call_method(term, "stride"_name);
  const auto same = [&](PyObject* name) {
    return python::equal(get(term, name), get(input, name));
  };
  if (!python::equal(strides, call_method(input, "stride"_name)) ||
      python::checked(PySequence_Contains(strides.get(), python::from_integer(0).get())) ||
      !same("shape"_name) || !same("dtype"_name) || !same("device"_name)) {
    return false;
  }
  set(work, "residual"_name, term);
  return true;
}

}  // namespace ridgeline::pytorch
