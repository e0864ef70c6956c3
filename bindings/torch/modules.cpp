// Looks into a `torch.nn.Module`, as every fused layer must at every call. In Python these lookups
// take microseconds longer, which a model at batch 1 notices.
#include <algorithm>
#include <array>

#include "python/object.h"

namespace ridgeline::pytorch {
namespace {

using python::attribute;
using python::intern;
using python::Ref;

// None if it has been patched.
Ref stock_method(const Ref& type, const char* method, const Ref& globals) {
  const Ref function = attribute(type.get(), method);
  const bool stock = PyObject_HasAttrString(function.get(), "__globals__") != 0 &&
                     attribute(function.get(), "__globals__").get() == globals.get();
  return stock ? function : python::none();
}

struct Torch {
  Ref source{PyImport_ImportModule("torch.nn.modules.module")};
  Ref globals = attribute(source.get(), "__dict__");
  Ref base = attribute(source.get(), "Module");
  Ref stock_getattr = stock_method(base, "__getattr__", globals);
  std::array<Ref, 2> registries{intern("_parameters"), intern("_buffers")};
  std::array<Ref, 4> own_hooks{intern("_forward_hooks"), intern("_forward_pre_hooks"),
                               intern("_backward_hooks"), intern("_backward_pre_hooks")};
  std::array<Ref, 4> global_hooks{
      intern("_global_forward_hooks"), intern("_global_forward_pre_hooks"),
      intern("_global_backward_hooks"), intern("_global_backward_pre_hooks")};
  Ref forward = intern("forward");
  Ref call = intern("__call__");
  Ref getattr = intern("__getattr__");
  Ref getattribute = intern("__getattribute__");
};

// Never destroyed, since Python may be gone by then.
const Torch* found = nullptr;

// Null if it is absent.
PyObject* entry(PyObject* dict, PyObject* key) {
  PyObject* value = PyDict_GetItemWithError(dict, key);
  if (value == nullptr && PyErr_Occurred() != nullptr) throw python::Raised{};
  return value;
}

bool all_empty(const Ref& dict, std::span<const Ref> keys) {
  return std::ranges::all_of(keys, [&](const Ref& key) {
    PyObject* hooks = entry(dict.get(), key.get());
    return hooks != nullptr && PyDict_Check(hooks) && PyDict_Size(hooks) == 0;
  });
}

class Module {
 public:
  explicit Module(PyObject* object)
      : type_(Ref::to(reinterpret_cast<PyObject*>(Py_TYPE(object)))),
        own_(PyObject_GenericGetDict(object, nullptr)) {}

  PyObject* own(PyObject* key) const { return entry(own_.get(), key); }

  bool class_has(const Ref& key, PyObject* value) const {
    return attribute(type_.get(), key.get()).get() == value;
  }

  bool inherits(const Ref& key) const {
    return class_has(key, attribute(found->base.get(), key.get()).get());
  }

  bool has_no_hooks() const {
    return all_empty(own_, found->own_hooks) && all_empty(found->globals, found->global_hooks);
  }

  bool has_stock_lookup() const {
    return class_has(found->getattr, found->stock_getattr.get()) && inherits(found->getattribute);
  }

  // A parameter or buffer that no other attribute hides, or null.
  PyObject* registered(PyObject* key) const {
    if (own(key) != nullptr || PyObject_HasAttr(type_.get(), key) != 0) return nullptr;
    for (const Ref& registry : found->registries) {
      PyObject* tensors = own(registry.get());
      if (tensors == nullptr || !PyDict_CheckExact(tensors)) return nullptr;
      if (PyObject* value = entry(tensors, key)) return value;
    }
    return nullptr;
  }

 private:
  Ref type_;
  Ref own_;
};

// Takes a module, its class's `forward`, its own `forward` or None, and names that it must lack.
Ref is_bare(PyObject* /*self*/, python::Arguments arguments) {
  if (arguments.size() < 3) throw std::invalid_argument("is_bare takes three arguments or more");
  const Module module(arguments[0]);
  PyObject* installed = arguments[2] == Py_None ? nullptr : arguments[2];
  const bool bare =
      module.has_no_hooks() && module.own(found->forward.get()) == installed &&
      module.class_has(found->forward, arguments[1]) && module.inherits(found->call) &&
      std::ranges::none_of(arguments.subspan(3), [&](PyObject* key) { return module.own(key); });
  return Ref::to(bare ? Py_True : Py_False);
}

// Takes a module and names, and returns a tuple of what `getattr` would give for each.
Ref attributes(PyObject* /*self*/, python::Arguments arguments) {
  if (arguments.empty()) throw std::invalid_argument("attributes takes a module");
  const Module module(arguments[0]);
  const bool stock = module.has_stock_lookup();
  return python::make_tuple(arguments.subspan(1), [&](PyObject* key) {
    PyObject* value = stock ? module.registered(key) : nullptr;
    return value ? Ref::to(value) : attribute(arguments[0], key);
  });
}

}  // namespace
}  // namespace ridgeline::pytorch

// NOLINTNEXTLINE(readability-identifier-naming)
PyMODINIT_FUNC PyInit_modules() try {
  using namespace ridgeline::pytorch;
  using ridgeline::python::function;
  static PyMethodDef functions[] = {
      function<is_bare>("is_bare"), function<attributes>("attributes"), {}};
  static PyModuleDef module{PyModuleDef_HEAD_INIT, "modules", nullptr, -1, functions};
  found = new Torch;
  return PyModule_Create(&module);
} catch (const ridgeline::python::Raised&) {
  return nullptr;
}
