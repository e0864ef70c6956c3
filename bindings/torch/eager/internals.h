// What the eager path asks of PyTorch beyond the stable ABI. Only internals.cpp has the private
// names, as _torch/internals.py does for Python.
#pragma once

#include <array>

#include "../tensors.h"
#include "python/object.h"

namespace ridgeline::pytorch {

using python::Arguments;
using python::Ref;
using python::operator""_name;

/// The classes that the eager path tests for, and the keys of a module's `__dict__`.
struct Names {
  Ref tensor, parameter, module, linear, out_of_memory;
  /// `Module.__getattr__`, or None if it had been patched before the import.
  Ref stock_getattr, stock_getattribute;
  PyObject *parameters, *buffers, *children, *forward_pre_hooks, *compiled_call, *convolve;
  std::array<PyObject*, 3> other_hooks;
};

/// Raises AttributeError if this PyTorch lacks something.
void find_internals();
const Names& names();

bool has_global_hooks();
bool has_function_mode();
/// Whether anything waits to see or transform ops: a mode, a profiler or torch.func.
bool is_observed();
bool is_jit_tracing();
bool is_tracing_before_dispatch();
bool in_compiled_code();
bool in_backward();
bool is_autocasting();
bool is_autocasting(DeviceType device);
/// The name by which PyTorch knows it.
inline PyObject* name_of(DeviceType device) {
  return device == DeviceType::cuda ? "cuda"_name : "cpu"_name;
}
Ref autocast_dtype(DeviceType device);
Ref saved_tensor_hooks();

/// A Tensor or a Parameter, and no subclass.
bool is_plain_tensor(PyObject* object);
bool has_storage(PyObject* tensor);
bool has_gradient_hooks(PyObject* tensor);
std::int64_t version_of(PyObject* tensor);
/// Tells autograd that a tuple of tensors has been written.
void mark_written(const Ref& tensors);
void save_for_backward(PyObject* ctx, const Ref& tensors);
/// Backward then gets None for an output that was not used.
void allow_absent_gradients(PyObject* ctx);
void mark_non_differentiable(PyObject* ctx, PyObject* tensor);

/// One of Python's plain tensors as the stable ABI sees it, for as long as both objects live.
class Borrowed {
 public:
  explicit Borrowed(PyObject* tensor);
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() = default;

  const TensorRef& operator*() const { return tensor_; }
  const TensorRef* operator->() const { return &tensor_; }

  /// Whether it has sizes and strides.
  bool is_dense() const;

 private:
  PyObject* object_;
  void* implementation_;
  TensorRef tensor_{reinterpret_cast<AtenTensorHandle>(&implementation_)};
};

inline bool is_dense_tensor(PyObject* object) {
  return is_plain_tensor(object) && Borrowed(object).is_dense();
}

/// A list, with None for those that are absent.
Ref from_tensors(std::span<const MaybeTensor> tensors);

}  // namespace ridgeline::pytorch
