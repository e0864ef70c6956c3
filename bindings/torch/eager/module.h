// Looks into a `torch.nn.Module` as Python would, without the frame of `Module.__getattr__`.
#pragma once

#include "internals.h"

namespace ridgeline::pytorch {

inline bool is_module(PyObject* object) {
  return python::is_instance(object, names().module.get());
}

/// It remembers the module's classes, so it must not be kept while the user's code runs.
class Module {
 public:
  explicit Module(PyObject* object)
      : object_(object), own_(PyObject_GenericGetDict(object, nullptr)) {}

  PyObject* object() const { return object_; }
  PyObject* dict() const { return own_.get(); }

  /// An entry of `__dict__`. Borrowed, or null.
  PyObject* own(PyObject* name) const { return python::entry(own_.get(), name); }

  /// What `getattr` would give, if that runs no code of the user's. Borrowed, or null.
  PyObject* stored(PyObject* name) const;

  /// As `getattr`.
  Ref get(PyObject* name) const {
    PyObject* value = stored(name);
    return value != nullptr ? Ref::to(value) : python::get(object_, name);
  }

  /// For a setting such as `training`.
  bool is_set(PyObject* name) const {
    PyObject* value = own(name);
    return python::is_true(value != nullptr ? value : get(name).get());
  }

  /// Forward pre-hooks of the class `harmless` do not count.
  bool is_hooked(PyObject* harmless = nullptr) const;

 private:
  // The dicts of the class and its bases. Empty unless attributes are looked up in the stock way.
  std::span<PyObject* const> class_dicts() const;

  PyObject* object_;
  Ref own_;
  mutable std::array<PyObject*, 16> class_dicts_;
  mutable std::optional<std::size_t> classes_;
};

}  // namespace ridgeline::pytorch
