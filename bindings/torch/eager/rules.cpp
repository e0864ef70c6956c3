#include "rules.h"

#include <dlfcn.h>

#include <algorithm>

namespace ridgeline::pytorch {
namespace {

using python::entry;
using python::get;
using python::item;

// Python updates these in place. They are never freed.
struct Tables {
  Ref modules, functions, call_guards, iterators, excluded, was_hooked, function_class,
      method_class, weight_norm_hook;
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

using Getter = PyObject* (*)(PyObject*);

// Reading these as attributes calls the process's audit hooks, which libraries such as filelock
// install in Python. The functions are public, but outside the limited API. Null for other names.
Getter function_getter(PyObject* name) {
  for (const auto& [attribute, symbol] :
       {std::pair{"__code__", "PyFunction_GetCode"},
        std::pair{"__defaults__", "PyFunction_GetDefaults"},
        std::pair{"__kwdefaults__", "PyFunction_GetKwDefaults"}}) {
    if (PyUnicode_CompareWithASCIIString(name, attribute) == 0) {
      return reinterpret_cast<Getter>(dlsym(RTLD_DEFAULT, symbol));
    }
  }
  return nullptr;
}

bool is_function(PyObject* object) {
  return python::type_of(object) == tables->function_class.get();
}

bool holds(const Guard& guard) {
  if (guard.globals != nullptr) return entry(guard.globals, guard.name) == guard.value;
  if (guard.getter == nullptr) {
    return optional_attribute(guard.owner, guard.name).get() == guard.value;
  }
  PyObject* value = guard.getter(guard.owner);
  return (value != nullptr ? value : Py_None) == guard.value;
}

Facts read_facts(const Ref& rule) {
  const auto field = [&](PyObject* name) { return get(rule, name).get(); };
  const auto rank = [&](int end) {
    return static_cast<std::size_t>(python::to_integer(item(field("ranks"_name), end)));
  };
  return {.role = static_cast<Role>(python::to_integer(field("role"_name))),
          .code = static_cast<int>(python::to_integer(field("code"_name))),
          .guards = read_guards(field("guards"_name)),
          .releases_from = python::to_integer(field("releases_from"_name)),
          .least_rank = rank(0),
          .most_rank = rank(1),
          .may_synchronise = python::is_true(field("may_synchronise"_name)),
          .takes_sum = python::is_true(field("takes_sum"_name)),
          .owner = field("owner"_name),
          .name = field("name"_name),
          .required = field("required"_name),
          .parameters = field("parameters"_name),
          .probability = field("probability"_name),
          .tail = field("tail"_name),
          .eager = field("eager"_name)};
}

// Python replaces its one failing guard by the real ones, once.
std::span<const Guard> call_guards() {
  static std::vector<Guard> guards;
  PyObject* list = tables->call_guards.get();
  if (std::ssize(guards) != PyList_Size(list)) guards = read_guards(list);
  return guards;
}

// The rule of the module's `forward`, before its guards are checked.
Rule candidate_rule(const Module& module) {
  Ref function;
  if (PyObject* own = module.own("forward"_name)) {
    if (python::type_of(own) != tables->method_class.get() ||
        get(own, "__self__"_name).get() != module.object()) {
      return {};
    }
    function = get(own, "__func__"_name);
    if (Ref rule = optional_attribute(function.get(), "ridgeline_rule"_name)) {
      static const Getter get_code = function_getter("__code__"_name);
      const bool ours =
          is_function(function.get()) && holds({.owner = function.get(),
                                                .name = "__code__"_name,
                                                .value = get(rule, "entry"_name).get(),
                                                .getter = get_code});
      return ours ? Rule(std::move(rule)) : Rule();
    }
  } else {
    function = optional_attribute(python::type_of(module.object()), "forward"_name);
  }
  const bool plain = function && is_function(function.get());
  PyObject* rule = plain ? entry(tables->modules.get(), function.get()) : nullptr;
  return rule != nullptr ? Rule(Ref::to(rule)) : Rule();
}

// As `remembered` in Python.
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

bool only_calls_forward(const Module& module, PyObject* harmless_hook) {
  PyObject* compiled = module.own(names().compiled_call);
  return !counts_as_hooked(module, harmless_hook) && (compiled == nullptr || compiled == Py_None) &&
         module.own(tables->excluded.get()) == nullptr && guards_hold(call_guards(), module);
}

// `setting(name)` reads the module's attribute, or the function's argument.
std::optional<Fusion> describe(const Rule& rule, const auto& setting) {
  PyObject* required = rule->required;
  for (Py_ssize_t i = 0; i < python::length(required); ++i) {
    const Ref value = setting(item(item(required, i), 0));
    if (python::is_instance(value.get(), names().tensor.get()) ||
        !python::equal(value, item(item(required, i), 1))) {
      return {};
    }
  }
  Fusion fusion{static_cast<Activation>(rule->code)};
  if (fusion.activation == Activation::leaky_relu) {
    const Ref slope = setting("negative_slope"_name);
    if (!python::is_number(slope.get())) return {};
    fusion.negative_slope = python::to_real(slope.get());
  } else if (fusion.activation == Activation::prelu) {
    fusion.slope = setting("weight"_name);
    if (!is_plain_tensor(fusion.slope.get())) return {};
  }
  return fusion;
}

std::optional<Fusion> describe_call(const Rule& rule, PyObject* args, PyObject* kwargs) {
  PyObject* parameters = rule->parameters;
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

std::vector<Guard> read_guards(PyObject* list) {
  std::vector<Guard> guards;
  python::for_each(list, [&](PyObject* guard) {
    PyObject* owner = item(guard, 0);
    guards.push_back({owner == Py_None ? nullptr : owner, item(guard, 1), item(guard, 2),
                      PyModule_CheckExact(owner) ? PyModule_GetDict(owner) : nullptr,
                      is_function(owner) ? function_getter(item(guard, 1)) : nullptr});
    return true;
  });
  return guards;
}

Rule::Rule(Ref object) : object_(std::move(object)) {
  Ref facts = get(object_, "facts"_name);
  if (facts.get() == Py_None) {
    facts = python::box(read_facts(object_));
    python::set(object_, "facts"_name, facts);
  }
  facts_ = &python::unbox<Facts>(facts.get());
}

Ref bind_rules(PyObject* /*self*/, Arguments arguments) {
  const auto table = [&](const char* name) { return python::attribute(arguments[0], name); };
  tables = new Tables{table("MODULES"),      table("FUNCTIONS"),  table("CALL_GUARDS"),
                      table("ITERATORS"),    table("EXCLUDED"),   table("WAS_HOOKED"),
                      table("FunctionType"), table("MethodType"), Ref::to(arguments[1])};
  return python::none();
}

bool guards_hold(std::span<const Guard> guards, const Module& module, PyObject* own_method) {
  return std::ranges::all_of(guards, [&](const Guard& guard) {
    if (guard.owner != nullptr) return holds(guard);
    return (guard.name == own_method || module.own(guard.name) == nullptr) &&
           optional_attribute(python::type_of(module.object()), guard.name).get() == guard.value;
  });
}

Rule likely_rule(PyObject* callee) {
  return is_module(callee) ? candidate_rule(Module(callee)) : Rule();
}

Rule rule_of(PyObject* callee) {
  if (!is_module(callee)) return {};
  const Module module(callee);
  Rule rule = candidate_rule(module);
  if (rule->role == Role::unknown) return {};
  // Weight norm's hook does nothing for a call that is not observed.
  PyObject* harmless = rule->role == Role::convolution ? tables->weight_norm_hook.get() : nullptr;
  const bool applies =
      only_calls_forward(module, harmless) && guards_hold(rule->guards, module, "forward"_name);
  return applies ? std::move(rule) : Rule();
}

bool runs_own_forward(const Module& module) {
  const bool replaced =
      module.own("forward"_name) != nullptr && candidate_rule(module)->role != Role::parent;
  return !replaced && only_calls_forward(module, nullptr);
}

bool is_too_small(const Module& module, PyObject* input) {
  PyObject* least = module.own("_ridgeline_large_only"_name);
  if (least == nullptr || !is_dense_tensor(input)) return false;
  const Borrowed x(input);
  return x->numel() < python::to_integer(least) &&
         x->device().value_or(Device{}).type == DeviceType::cuda;
}

bool is_transparent(PyObject* callee, const Rule& rule) {
  if (rule->role != Role::dropout) return false;
  if (rule->probability == Py_None) return true;
  const Module module(callee);
  return !module.is_set("training"_name) || !module.is_set(rule->probability);
}

std::optional<Fusion> activation_of(PyObject* callee, const Rule& rule, PyObject* args,
                                    PyObject* kwargs) {
  if (is_module(callee)) {
    if (rule->role != Role::activation || args != nullptr) return {};
    const Module module(callee);
    return describe(rule, [&](PyObject* name) { return module.get(name); });
  }
  PyObject* found = entry(tables->functions.get(), Ref(PyLong_FromVoidPtr(callee)).get());
  if (found == nullptr) return {};
  const Rule function(Ref::to(found));
  if (!guards_hold(function->guards, Module(found))) return {};
  return describe_call(function, args, kwargs);
}

bool is_stock_container(PyObject* object) {
  const Ref iterator = optional_attribute(python::type_of(object), "__iter__"_name);
  return iterator && python::checked(PySequence_Contains(tables->iterators.get(), iterator.get()));
}

}  // namespace ridgeline::pytorch
