#include "direct.h"

#include <algorithm>

namespace ridgeline::pytorch {
namespace {

using python::attribute;
using python::Ref;

// Interned, for quick lookups. Raises if `owner` has no such member.
Ref member_name(const Ref& owner, const char* name) {
  attribute(owner.get(), name);
  return python::intern(name);
}

// The stable ABI cannot yet turn Python's tensors into handles. These are what Inductor uses.
struct Torch {
  Ref core{PyImport_ImportModule("torch._C")};
  Ref tensor = attribute(Ref(PyImport_ImportModule("torch")).get(), "Tensor");
  Ref parameter = attribute(Ref(PyImport_ImportModule("torch.nn")).get(), "Parameter");
  Ref is_negated = attribute(tensor.get(), "is_neg");
  Ref has_storage = attribute(core.get(), "_has_storage");
  Ref count_modes = attribute(core.get(), "_len_torch_dispatch_stack");
  Ref is_included = attribute(core.get(), "_dispatch_tls_is_dispatch_key_included");
  Ref pre_dispatch = attribute(attribute(core.get(), "DispatchKey").get(), "PreDispatch");
  Ref profiler{PyImport_ImportModule("torch.autograd.profiler")};
  Ref is_profiling = member_name(profiler, "_is_profiler_enabled");
  Ref is_nested = member_name(tensor, "is_nested");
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

bool is_set(PyObject* owner, const Ref& name) { return is_true(attribute(owner, name.get())); }

bool is_watched() {
  return is_true(call(found->count_modes)) ||
         is_true(call(found->is_included, found->pre_dispatch.get())) ||
         is_set(found->profiler.get(), found->is_profiling);
}

// The kernel would refuse any other tensor too, but PyTorch then logs a stack trace.
bool is_strided(PyObject* tensor) {
  return PyObject_TypeCheck(tensor, reinterpret_cast<PyTypeObject*>(found->tensor.get())) &&
         is_true(call(found->has_storage, tensor)) && !is_set(tensor, found->is_nested);
}

bool is_plain(PyObject* argument) {
  if (argument == Py_None || PyLong_Check(argument) || PyFloat_Check(argument)) return true;
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(argument));
  return (type == found->tensor.get() || type == found->parameter.get()) &&
         !is_true(call(found->is_negated, argument));
}

}  // namespace

void prepare_direct_calls() { found = new Torch; }

bool may_call_directly(python::Arguments arguments) {
  return !is_watched() && std::ranges::all_of(arguments, is_plain) && is_strided(arguments[0]);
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
  return Ref(PyObject_CallObject(function, python::make_tuple(arguments, Ref::to).get()));
}

}  // namespace ridgeline::pytorch
