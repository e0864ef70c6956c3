#include "module.h"

#include <algorithm>

namespace ridgeline::pytorch {

using python::entry;

std::span<PyObject* const> Module::class_dicts() const {
  if (classes_) return {class_dicts_.data(), *classes_};
  classes_ = 0;
  PyObject* type = python::type_of(object_);
  const Ref bases = python::get(type, "__mro__"_name);
  const std::size_t count = PyTuple_Size(bases.get()) - 1;  // the last is `object`
  if (count > class_dicts_.size() ||
      python::get(type, "__getattr__"_name).get() != names().stock_getattr.get() ||
      python::get(type, "__getattribute__"_name).get() != names().stock_getattribute.get()) {
    return {};
  }
  for (std::size_t i = 0; i < count; ++i) {
    PyObject* base = python::item(bases, static_cast<Py_ssize_t>(i));
    if (!PyType_HasFeature(reinterpret_cast<PyTypeObject*>(base), Py_TPFLAGS_HEAPTYPE)) return {};
    class_dicts_.at(i) = Ref(PyObject_GenericGetDict(base, nullptr)).get();
  }
  return {class_dicts_.data(), classes_.emplace(count)};
}

PyObject* Module::stored(PyObject* name) const {
  // Asking the class would raise for a name that it lacks, which takes ten times as long.
  const auto has_name = [&](PyObject* dict) { return entry(dict, name) != nullptr; };
  if (class_dicts().empty() || std::ranges::any_of(class_dicts(), has_name)) return nullptr;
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
    return hooks == nullptr || !PyDict_Check(hooks) || PyDict_Size(hooks) > 0;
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
