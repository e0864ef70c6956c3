#include "rules.h"

namespace ridgeline::pytorch {
namespace {

using python::entry;
using python::get;
using python::item;

// Python updates these in place. They are never freed.
struct Tables {
  Ref modules, functions, call_guards, iterators, excluded, was_hooked, weight_norm_hook;
};
const Tables* tables = nullptr;

// Null if it is absent.
Ref optional_attribute(PyObject* object, PyObject* name) {
  PyObject* value = PyObject_GetAttr(object, name);
  if (value != nullptr) return Ref(value);
  if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw python::Raised{};
  PyErr_Clear();
  return {};
}

bool is_function(const Ref& object, const Ref& like) {
  return object && Py_TYPE(object.get()) == Py_TYPE(like.get());
}

// The rule of the module's `forward`, before its guards are checked. Null if there is none.
Ref candidate_rule(const Module& module) {
  const Ref stock = optional_attribute(python::type_of(module.object()), "forward"_name);
  if (PyObject* own = module.own("forward"_name)) {
    const Ref function = optional_attribute(own, "__func__"_name);
    if (!is_function(function, get(names().module, "forward"_name)) ||
        optional_attribute(own, "__self__"_name).get() != module.object()) {
      return {};
    }
    if (function.get() != stock.get()) {
      const Ref rule = optional_attribute(function.get(), "ridgeline_rule"_name);
      const bool ours =
          rule && get(rule, "entry"_name).get() == get(function, "__code__"_name).get();
      return ours ? rule : Ref();
    }
  }
  PyObject* rule = stock ? entry(tables->modules.get(), stock.get()) : nullptr;
  return rule != nullptr ? Ref::to(rule) : Ref();
}

// As `_counts_as_hooked` in Python.
bool counts_as_hooked(const Module& module, PyObject* harmless) {
  PyObject* mark = tables->was_hooked.get();
  if (module.is_hooked(harmless)) {
    python::checked(PyDict_SetItem(module.dict(), mark, Py_True));
    return true;
  }
  if (module.own(mark) == nullptr) return false;
  if (in_backward()) return true;
  python::checked(PyDict_DelItem(module.dict(), mark));
  return false;
}

bool is_number(const Ref& value) { return PyFloat_Check(value.get()) || PyLong_Check(value.get()); }

// `setting(name)` reads the module's attribute, or the function's argument.
std::optional<Fusion> describe(const Rule& rule, const auto& setting) {
  const Ref required = rule["required"_name];
  for (Py_ssize_t i = 0; i < python::length(required); ++i) {
    const Ref value = setting(item(item(required, i), 0));
    if (python::is_instance(value.get(), names().tensor.get()) ||
        !python::equal(value, item(item(required, i), 1))) {
      return {};
    }
  }
  Fusion fusion{static_cast<Activation>(python::to_integer(rule["code"_name].get()))};
  if (fusion.activation == Activation::leaky_relu) {
    const Ref slope = setting("negative_slope"_name);
    if (!is_number(slope)) return {};
    fusion.negative_slope = python::to_real(slope.get());
  } else if (fusion.activation == Activation::prelu) {
    fusion.slope = setting("weight"_name);
    if (!is_plain_tensor(fusion.slope.get())) return {};
  }
  return fusion;
}

std::optional<Fusion> describe_call(const Rule& rule, PyObject* args, PyObject* kwargs) {
  const Ref parameters = rule["parameters"_name];
  const Py_ssize_t positional = args != nullptr ? PyTuple_Size(args) : 0;
  Py_ssize_t unused = positional + (kwargs != nullptr ? PyDict_Size(kwargs) : 0);
  const Ref settings(PyDict_New());
  for (Py_ssize_t i = 0; i < python::length(parameters); ++i) {
    PyObject* name = item(item(parameters, i), 0);
    PyObject* given = i < positional ? item(args, i) : nullptr;
    if (given == nullptr && kwargs != nullptr) given = entry(kwargs, name);
    if (given != nullptr) --unused;
    PyObject* value = given != nullptr ? given : item(item(parameters, i), 1);
    python::checked(PyDict_SetItem(settings.get(), name, value));
  }
  if (unused > 0) return {};  // the function itself will say what is wrong
  return describe(rule,
                  [&](PyObject* name) { return Ref(PyObject_GetItem(settings.get(), name)); });
}

}  // namespace

Rule with_role(Ref object) {
  const auto role = static_cast<Role>(python::to_integer(get(object, "role"_name).get()));
  return {std::move(object), role};
}

Ref bind_rules(PyObject* /*self*/, Arguments arguments) {
  const auto table = [&](const char* name) { return python::attribute(arguments[0], name); };
  tables =
      new Tables{table("MODULES"),  table("FUNCTIONS"),  table("CALL_GUARDS"), table("ITERATORS"),
                 table("EXCLUDED"), table("WAS_HOOKED"), Ref::to(arguments[1])};
  return python::none();
}

bool guards_hold(const Ref& guards, const Module& module, PyObject* own_method) {
  bool hold = true;
  python::for_each(guards, [&](PyObject* guard) {
    PyObject *owner = item(guard, 0), *name = item(guard, 1);
    if (owner == Py_None) {
      if (name != own_method && module.own(name) != nullptr) return hold = false;
      owner = python::type_of(module.object());
    }
    return hold = optional_attribute(owner, name).get() == item(guard, 2);
  });
  return hold;
}

Rule rule_of(PyObject* callee) {
  if (!is_module(callee)) return {};
  const Module module(callee);
  Ref candidate = candidate_rule(module);
  if (!candidate) return {};
  Rule rule = with_role(std::move(candidate));
  const bool convolves = rule.role == Role::convolution;
  PyObject* compiled = module.own(names().compiled_call);
  if (counts_as_hooked(module, convolves ? tables->weight_norm_hook.get() : nullptr) ||
      (compiled != nullptr && compiled != Py_None) ||
      module.own(tables->excluded.get()) != nullptr || !guards_hold(tables->call_guards, module) ||
      !guards_hold(rule["guards"_name], module, "forward"_name)) {
    return {};
  }
  rule.weight_normed = convolves && python::is_true(module.own(names().forward_pre_hooks));
  return rule;
}

bool is_transparent(PyObject* callee, const Rule& rule) {
  if (rule.role != Role::dropout) return false;
  const Ref probability = rule["probability"_name];
  if (probability.get() == Py_None) return true;
  const Module module(callee);
  return !module.is_set("training"_name) || !module.is_set(probability.get());
}

std::optional<Fusion> activation_of(PyObject* callee, const Rule& rule, PyObject* args,
                                    PyObject* kwargs) {
  if (is_module(callee)) {
    if (rule.role != Role::activation || args != nullptr) return {};
    const Module module(callee);
    return describe(rule, [&](PyObject* name) { return module.get(name); });
  }
  PyObject* found = entry(tables->functions.get(), Ref(PyLong_FromVoidPtr(callee)).get());
  if (found == nullptr) return {};
  const Rule function = with_role(Ref::to(found));
  if (!guards_hold(function["guards"_name], Module(found))) return {};
  return describe_call(function, args, kwargs);
}

bool is_stock_container(PyObject* object) {
  const Ref iterator = optional_attribute(python::type_of(object), "__iter__"_name);
  return iterator && python::checked(PySequence_Contains(tables->iterators.get(), iterator.get()));
}

}  // namespace ridgeline::pytorch
