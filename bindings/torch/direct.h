// Calls an op's kernel straight from Python. On small tensors, PyTorch's dispatcher takes as long
// to box a norm's arguments as the norm takes to launch.
//
// Only plain tensors go this way. All else goes to the registered op, as do arguments that the
// kernel refuses, so that their errors have one source.
#pragma once

#include <string_view>

#include "python/object.h"
#include "tensors.h"

namespace ridgeline::pytorch {

/// Raises AttributeError if this PyTorch lacks something that direct calls need.
void prepare_direct_calls();

/// Whether no mode or profiler waits to see ops, and all arguments are plain tensors or numbers.
bool may_call_directly(python::Arguments arguments);

Tensor to_tensor(PyObject* object);
python::Ref from_tensors(const std::vector<Tensor>& tensors);
python::Ref call_with(PyObject* function, python::Arguments arguments);

template <class T>
T to_argument(PyObject* object) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return to_tensor(object);
  } else if constexpr (std::is_same_v<T, MaybeTensor>) {
    return object == Py_None ? T{} : to_tensor(object);
  } else if constexpr (std::is_same_v<T, double>) {
    return python::to_real(object);
  } else {
    if (std::is_same_v<T, bool> && !PyBool_Check(object)) throw std::invalid_argument("no bool");
    return static_cast<T>(python::to_integer(object));
  }
}

template <auto kernel>
struct Direct;

template <class... Args, std::vector<Tensor> (*kernel)(Args...)>
struct Direct<kernel> {
  /// Takes the registered op, and returns a function to call in its place.
  static python::Ref in_place_of(PyObject* /*module*/, python::Arguments op) {
    static PyMethodDef definition = python::function<call>("direct_call");
    return python::Ref(PyCFunction_New(&definition, op[0]));
  }

 private:
  static python::Ref call(PyObject* op, python::Arguments arguments) {
    if (arguments.size() == sizeof...(Args) && may_call_directly(arguments)) {
      if (const auto results = attempt(arguments)) return from_tensors(*results);
    }
    return call_with(op, arguments);
  }

  static std::optional<std::vector<Tensor>> attempt(python::Arguments arguments) try {
    auto next = arguments.begin();
    const std::tuple<std::remove_cvref_t<Args>...> values{
        to_argument<std::remove_cvref_t<Args>>(*next++)...};
    const python::Unlocked unlocked;
    return std::apply(kernel, values);
  } catch (const std::exception& error) {
    // A failure of the device or of memory must not be repeated: the kernel may have written.
    if (std::string_view(error.what()).starts_with("ridgeline: ")) throw;
    return std::nullopt;
  } catch (const python::Raised&) {
    PyErr_Clear();
    return std::nullopt;
  }
};

}  // namespace ridgeline::pytorch
