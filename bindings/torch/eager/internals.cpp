#include "internals.h"

#include <algorithm>
#include <cstring>

namespace ridgeline::pytorch {
namespace {

using python::call;
using python::get;
using python::is_true;

// Follows a dotted path from the package `torch`.
Ref find(std::string_view path) {
  Ref found(PyImport_ImportModule("torch"));
  while (!path.empty()) {
    const std::string name(path.substr(0, path.find('.')));
    found = python::attribute(found.get(), name.c_str());
    path.remove_prefix(std::min(path.size(), name.size() + 1));
  }
  return found;
}

// A variable of one of PyTorch's Python files, read afresh each time.
class Variable {
 public:
  Variable(const char* file, const char* name)
      : globals_(get(find(file), "__dict__"_name)), name_(python::intern(name)) {
    get(find(file), name_.get());
  }
  PyObject* value() const {
    PyObject* value = python::entry(globals_.get(), name_.get());
    return value != nullptr ? value : Py_None;
  }

 private:
  Ref globals_, name_;
};

Ref stock_getattr() {
  const Ref function = find("nn.Module.__getattr__");
  const bool stock =
      PyObject_HasAttr(function.get(), "__globals__"_name) != 0 &&
      get(function, "__globals__"_name).get() == find("nn.modules.module.__dict__").get();
  return stock ? function : python::none();
}

struct Internals {
  Names names{
      .tensor = find("Tensor"),
      .parameter = find("nn.Parameter"),
      .module = find("nn.Module"),
      .linear = find("nn.Linear"),
      .out_of_memory = find("OutOfMemoryError"),
      .stock_getattr = stock_getattr(),
      .stock_getattribute =
          get(reinterpret_cast<PyObject*>(&PyBaseObject_Type), "__getattribute__"_name),
      .parameters = "_parameters"_name,
      .buffers = "_buffers"_name,
      .children = "_modules"_name,
      .forward_pre_hooks = "_forward_pre_hooks"_name,
      .compiled_call = "_compiled_call_impl"_name,
      .convolve = "_conv_forward"_name,
      .other_hooks = {"_forward_hooks"_name, "_backward_hooks"_name, "_backward_pre_hooks"_name}};
  std::array<Variable, 4> global_hooks{{{"nn.modules.module", "_global_forward_hooks"},
                                        {"nn.modules.module", "_global_forward_pre_hooks"},
                                        {"nn.modules.module", "_global_backward_hooks"},
                                        {"nn.modules.module", "_global_backward_pre_hooks"}}};
  Variable is_profiling{"autograd.profiler", "_is_profiler_enabled"};
  Variable forward_mode_level{"autograd.forward_ad", "_current_level"};
  Variable any_dispatch_mode{"utils._python_dispatch", "_is_in_torch_dispatch_mode"};
  Ref is_autocasting = find("_C._is_any_autocast_enabled");
  Ref is_autocasting_on = find("is_autocast_enabled");
  Ref autocast_dtype = find("get_autocast_dtype");
  Ref has_function_mode = find("_C._is_torch_function_mode_enabled");
  Ref count_dispatch_modes = find("_C._len_torch_dispatch_stack");
  Ref is_transforming = find("_C._are_functorch_transforms_active");
  Ref tracing_state = find("_C._get_tracing_state");
  Ref includes_key = find("_C._dispatch_tls_is_dispatch_key_included");
  Ref pre_dispatch = find("_C.DispatchKey.PreDispatch");
  Ref frame_callback = find("_C._dynamo.eval_frame.get_eval_frame_callback");
  Ref backward_id = find("_C._current_graph_task_id");
  Ref saved_tensor_hooks = find("_C._autograd._top_saved_tensors_default_hooks");
  Ref has_storage = find("_C._has_storage");
  Ref increment_version = find("_C._increment_version");
  // The stable ABI of 2.10 cannot turn handles into Python's tensors. Inductor uses this.
  Ref from_handles = find("_C._aoti.alloc_tensors_by_stealing_from_void_ptrs");
};

// Never destroyed, since Python may be gone by then.
const Internals* found = nullptr;

bool asks(const Ref& function) { return is_true(call(function).get()); }

}  // namespace

void find_internals() {
  found = new Internals;
  // `Borrowed` relies on a handle pointing at one word, which Python knows as `_cdata`.
  const Ref sample = call(find("nn.Parameter"));
  const Ref boxed = call(find("_C._aoti.unsafe_alloc_void_ptr_from_tensor"), sample);
  const Tensor owned(&python::unbox<AtenTensorOpaque>(boxed.get()));
  if (std::memcmp(owned.get(), Borrowed(sample.get())->get(), sizeof(void*)) != 0) {
    PyErr_SetString(PyExc_AttributeError, "this PyTorch's tensor handles have another layout");
    throw python::Raised{};
  }
}

const Names& names() { return found->names; }

bool has_global_hooks() {
  return std::ranges::any_of(found->global_hooks,
                             [](const Variable& hooks) { return is_true(hooks.value()); });
}

bool has_function_mode() { return asks(found->has_function_mode); }

bool is_observed() {
  return has_function_mode() || asks(found->count_dispatch_modes) || asks(found->is_transforming) ||
         is_true(found->is_profiling.value()) ||
         python::to_integer(found->forward_mode_level.value()) >= 0;
}

bool is_jit_tracing() { return call(found->tracing_state).get() != Py_None; }

bool is_tracing_before_dispatch() {
  return is_true(found->any_dispatch_mode.value()) &&
         is_true(call(found->includes_key, found->pre_dispatch).get());
}

bool in_compiled_code() { return asks(found->frame_callback); }

bool in_backward() { return python::to_integer(call(found->backward_id).get()) != -1; }

bool is_autocasting() { return asks(found->is_autocasting); }

bool is_autocasting(DeviceType device) {
  return is_autocasting() && is_true(call(found->is_autocasting_on, name_of(device)).get());
}

Ref autocast_dtype(DeviceType device) { return call(found->autocast_dtype, name_of(device)); }

Ref saved_tensor_hooks() { return call(found->saved_tensor_hooks, Py_True); }

bool is_plain_tensor(PyObject* object) {
  const PyObject* type = python::type_of(object);
  return type == names().tensor.get() || type == names().parameter.get();
}

bool has_storage(PyObject* tensor) { return is_true(call(found->has_storage, tensor).get()); }

bool has_gradient_hooks(PyObject* tensor) {
  return is_true(get(tensor, "_backward_hooks"_name).get()) ||
         is_true(get(tensor, "_post_accumulate_grad_hooks"_name).get());
}

std::int64_t version_of(PyObject* tensor) {
  return python::to_integer(get(tensor, "_version"_name).get());
}

void mark_written(const Ref& tensors) { call(found->increment_version, tensors); }

void save_for_backward(PyObject* ctx, const Ref& tensors) {
  python::set(ctx, "to_save"_name, tensors);
}

void allow_absent_gradients(PyObject* ctx) { python::set(ctx, "materialize_grads"_name, Py_False); }

void mark_non_differentiable(PyObject* ctx, PyObject* tensor) {
  python::set(ctx, "non_differentiable"_name, python::pack(tensor));
}

Borrowed::Borrowed(PyObject* tensor)
    : object_(tensor), implementation_(PyLong_AsVoidPtr(get(tensor, "_cdata"_name).get())) {}

bool Borrowed::is_dense() const {
  return tensor_.is_strided() && !is_true(get(object_, "is_nested"_name).get());
}

Ref from_tensors(std::span<const MaybeTensor> tensors) {
  const Ref handles(PyList_New(std::ssize(tensors)));
  for (Py_ssize_t i = 0; const MaybeTensor& tensor : tensors) {
    AtenTensorHandle handle = nullptr;
    if (tensor) TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor->get(), &handle));
    Ref boxed = tensor ? Ref(PyCapsule_New(handle, nullptr, nullptr)) : python::none();
    PyList_SetItem(handles.get(), i++, boxed.release());
  }
  return call(found->from_handles, handles);
}

}  // namespace ridgeline::pytorch
