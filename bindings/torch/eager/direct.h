// What the calls that go past the dispatcher share.
#pragma once

#include <algorithm>

#include "internals.h"

namespace ridgeline::pytorch {

Ref from_enum(auto value) { return python::from_integer(static_cast<int>(value)); }

inline Ref dtype_code_of(const Ref& tensor) {
  return from_enum(Borrowed(tensor.get())->dtype().value_or(DType::float32));
}

inline Dims to_dims(PyObject* tuple) {
  Dims sizes(python::length(tuple));
  for (Py_ssize_t i = 0; i < std::ssize(sizes); ++i)
    sizes[i] = python::to_integer(python::item(tuple, i));
  return sizes;
}

/// Python's tensors for one pass, some of which may be None.
template <std::size_t N>
class BorrowedTensors {
 public:
  explicit BorrowedTensors(const std::array<Ref, N>& objects) {
    for (std::size_t i = 0; i < N && usable_; ++i) {
      PyObject* object = objects[i].get();
      if (object == Py_None) continue;
      usable_ = is_plain_tensor(object) &&
                refs_[i].emplace(*borrowed_[i].emplace(object)).is_strided() &&
                !python::is_true(python::call_method(object, "is_neg"_name).get());
    }
  }

  // False if one's memory does not hold its values as they are. The kernels would refuse most of
  // those too, but PyTorch then logs a stack trace.
  explicit operator bool() const { return usable_; }
  const std::array<MaybeRef, N>& operator*() const { return refs_; }

 private:
  std::array<std::optional<Borrowed>, N> borrowed_;
  std::array<MaybeRef, N> refs_;
  bool usable_ = true;
};

template <std::size_t N>
std::array<Ref, N> first_items(PyObject* tuple) {
  std::array<Ref, N> items;
  for (std::size_t i = 0; i < N; ++i) items[i] = Ref::to(python::item(tuple, i));
  return items;
}

/// Empty if the pass refuses its arguments. Python then repeats it, so that errors have one source.
template <class Pass>
auto attempt(const Pass& pass) -> std::optional<decltype(pass())> {
  try {
    const python::Unlocked unlocked;
    return pass();
  } catch (const OutOfMemory& error) {
    PyErr_SetString(names().out_of_memory.get(), error.what());
    throw python::Raised{};
  } catch (const std::exception& error) {
    // A failure of the device must not be repeated: the kernel may have written.
    if (std::string_view(error.what()).starts_with("ridgeline: ")) throw;
    return std::nullopt;
  }
}

inline bool needs_grad(std::span<const Ref> tensors) {
  return aoti_torch_grad_mode_is_enabled() && std::ranges::any_of(tensors, [](const Ref& tensor) {
           return tensor.get() != Py_None &&
                  python::is_true(python::get(tensor, "requires_grad"_name).get());
         });
}

/// Whether nothing watches, records or differentiates this backward pass.
inline bool is_plain_backward() {
  return !aoti_torch_grad_mode_is_enabled() && !is_observed() && !is_jit_tracing() &&
         !is_tracing_before_dispatch();
}

inline bool is_plain_gradient(PyObject* grad) { return is_plain_tensor(grad) && has_storage(grad); }

/// A `torch.autograd.Function` whose passes are C functions. Its members are never freed.
struct AutogradFunction {
  PyObject* apply = nullptr;
  /// Python's backward pass, for whatever is unusual.
  PyObject* gradients = nullptr;

  /// Takes those two, with the class of the function's nodes between them.
  void bind(Arguments arguments, PyMethodDef& backward) {
    auto* node_class = reinterpret_cast<PyTypeObject*>(arguments[1]);
    python::set(arguments[1], "apply"_name, Ref(PyDescr_NewMethod(node_class, &backward)));
    apply = Ref::to(arguments[0]).release();
    gradients = Ref::to(arguments[2]).release();
  }
};

}  // namespace ridgeline::pytorch
