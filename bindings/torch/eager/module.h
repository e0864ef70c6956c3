// Looks into a `torch.nn.Module` as Python would, without the frame of `Module.__getattr__`.
#pragma once

#include "internals.h"

namespace ridgeline::pytorch {

/// What the object's class or a base has under a name, as it stands there. Borrowed, or null.
PyObject* class_attribute(PyObject* object, PyObject* name);

inline bool is_module(PyObject* object) {
  return python::is_instance(object, names().module.get());
}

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

  bool is_set(PyObject* name) const { return python::is_true(get(name).get()); }

  /// Forward pre-hooks of the class `harmless` do not count.
  bool is_hooked(PyObject* harmless = nullptr) const;

 private:
  bool has_stock_lookup() const;

  PyObject* object_;
  Ref own_;
};

}  // namespace ridgeline::pytorch
