#include "module.h"

#include <algorithm>

namespace ridgeline::pytorch {

using python::entry;

// Asking the class would raise for a name that it lacks, which takes ten times as long.
PyObject* class_attribute(PyObject* object, PyObject* name) {
  const Ref bases = python::get(python::type_of(object), "__mro__"_name);
  for (Py_ssize_t i = 0, count = PyTuple_Size(bases.get()); i < count; ++i) {
    PyObject* base = python::item(bases, i);
    if (base == reinterpret_cast<PyObject*>(&PyBaseObject_Type)) break;
    if ((PyType_GetFlags(reinterpret_cast<PyTypeObject*>(base)) & Py_TPFLAGS_HEAPTYPE) == 0) {
      if (PyObject_HasAttr(base, name) != 0) return base;  // a built-in's own: no plain value
    } else if (PyObject* value = entry(Ref(PyObject_GenericGetDict(base, nullptr)).get(), name)) {
      return value;
    }
  }
  return nullptr;
}

bool Module::has_stock_lookup() const {
  static const Ref generic =
      python::get(reinterpret_cast<PyObject*>(&PyBaseObject_Type), "__getattribute__"_name);
  PyObject* type = python::type_of(object_);
  return python::get(type, "__getattr__"_name).get() == names().stock_getattr.get() &&
         python::get(type, "__getattribute__"_name).get() == generic.get();
}

PyObject* Module::stored(PyObject* name) const {
  if (class_attribute(object_, name) != nullptr || !has_stock_lookup()) return nullptr;
  if (PyObject* value = own(name)) return value;
  for (PyObject* key : {names().parameters, names().buffers, names().children}) {
    PyObject* registry = own(key);
    if (registry == nullptr || !PyDict_CheckExact(registry)) return nullptr;
    if (PyObject* value = entry(registry, name)) return value;
  }
  return nullptr;
}

bool Module::is_hooked(PyObject* harmless) const {
  const auto has_any = [&](PyObject* key) {
    PyObject* hooks = own(key);
    return hooks == nullptr || python::is_true(hooks);
  };
  if (std::ranges::any_of(names().other_hooks, has_any) || has_global_hooks()) return true;
  if (!has_any(names().forward_pre_hooks)) return false;

  PyObject *hooks = own(names().forward_pre_hooks), *key = nullptr, *hook = nullptr;
  if (hooks == nullptr || !PyDict_Check(hooks)) return true;
  for (Py_ssize_t position = 0; PyDict_Next(hooks, &position, &key, &hook) != 0;) {
    if (python::type_of(hook) != harmless) return true;
  }
  return false;
}

}  // namespace ridgeline::pytorch
