#include "direct.h"

#include <algorithm>

namespace ridgeline::pytorch {
namespace {

using python::attribute;
using python::Ref;

// The stable ABI cannot yet turn Python's tensors into handles. These are what Inductor uses.
struct Torch {
  Ref core{PyImport_ImportModule("torch._C")};
  Ref tensor = attribute(Ref(PyImport_ImportModule("torch")).get(), "Tensor");
  Ref parameter = attribute(Ref(PyImport_ImportModule("torch.nn")).get(), "Parameter");
  Ref is_negated = attribute(tensor.get(), "is_neg");
  Ref count_modes = attribute(core.get(), "_len_torch_dispatch_stack");
  Ref is_profiling = attribute(attribute(core.get(), "_autograd").get(), "_profiler_enabled");
  Ref handles = attribute(core.get(), "_aoti");
  Ref to_handle = attribute(handles.get(), "unsafe_alloc_void_ptr_from_tensor");
  Ref from_handles = attribute(handles.get(), "alloc_tensors_by_stealing_from_void_ptrs");
};

// Never destroyed, since Python may be gone by then.
const Torch* found = nullptr;

Ref call(const Ref& function, PyObject* argument = nullptr) {
  return Ref(PyObject_CallFunctionObjArgs(function.get(), argument, nullptr));
}

bool is_true(const Ref& value) { return PyObject_IsTrue(value.get()) != 0; }

// A tensor without memory of its own, such as a sparse one, makes the kernel throw.
bool is_plain(PyObject* argument) {
  if (argument == Py_None || PyLong_Check(argument) || PyFloat_Check(argument)) return true;
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(argument));
  return (type == found->tensor.get() || type == found->parameter.get()) &&
         !is_true(call(found->is_negated, argument));
}

}  // namespace

void prepare_direct_calls() { found = new Torch; }

bool may_call_directly(python::Arguments arguments) {
  return !is_true(call(found->count_modes)) && !is_true(call(found->is_profiling)) &&
         std::ranges::all_of(arguments, is_plain);
}

Tensor to_tensor(PyObject* object) {
  const Ref handle = call(found->to_handle, object);
  return Tensor(&python::unbox<AtenTensorOpaque>(handle.get()));
}

Ref from_tensors(const std::vector<Tensor>& tensors) {
  const Ref handles = python::from_vector(tensors, [](const Tensor& tensor) {
    AtenTensorHandle handle = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor.get(), &handle));
    return Ref(PyCapsule_New(handle, nullptr, nullptr));
  });
  return call(found->from_handles, handles.get());
}

Ref call_with(PyObject* function, python::Arguments arguments) {
  const Ref tuple(PyTuple_New(std::ssize(arguments)));
  for (Py_ssize_t i = 0; i < std::ssize(arguments); ++i) {
    PyTuple_SetItem(tuple.get(), i, Py_NewRef(arguments[i]));
  }
  return Ref(PyObject_CallObject(function, tuple.get()));
}

}  // namespace ridgeline::pytorch
