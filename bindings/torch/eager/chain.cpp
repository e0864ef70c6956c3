#include "chain.h"

#include "direct.h"
#include "formula.h"
#include "layer.h"
#include "layer_span.h"
#include "pending.h"

namespace ridgeline::pytorch::chain {
namespace {

using python::call_method;
using python::get;
using python::is_true;
using python::item;

// Lets the function of the same name in chain.py take the call.
Ref in_python(PyObject* name, Arguments arguments) {
  const Ref all = python::make_tuple(arguments, Ref::to);
  return Ref(PyObject_CallObject(get(python_side().chain, name).get(), all.get()));
}

// What a stock container yields, without the frame of its `__iter__`.
Ref items_of(PyObject* container) {
  if (!is_module(container)) return Ref::to(container);
  return call_method(get(container, names().children), "values"_name);
}

// The layers that a result is likely to pass next: the rest of a container, then what follows that.
struct Ahead {
  PyObject* layers = nullptr;
  Py_ssize_t first = 0;
  const Ahead* outer = nullptr;
  PyObject *owner = nullptr, *names_of_children = nullptr;
};

// Empty if the layers do nothing.
std::optional<bool> leads_to_norm(const Ahead& ahead);

std::optional<bool> starts_with_norm(PyObject* layer) {
  if (layer == nullptr || layer == Py_None) return {};
  const Rule rule = likely_rule(layer);
  if (rule->role == Role::sequence) return leads_to_norm({.layers = layer});
  if (rule->role == Role::permutation || is_transparent(layer, rule)) return {};
  return rule->role == Role::norm || rule->role == Role::formula;
}

std::optional<bool> leads_to_norm(const Ahead& ahead) {
  std::optional<bool> found;
  if (ahead.layers != nullptr) {
    Py_ssize_t index = 0;
    python::for_each(items_of(ahead.layers), [&](PyObject* layer) {
      if (index++ >= ahead.first) found = starts_with_norm(layer);
      return !found;
    });
  } else if (ahead.owner != nullptr && ahead.owner != Py_None) {
    const Ref children = get(ahead.owner, names().children);
    python::for_each(ahead.names_of_children, [&](PyObject* name) {
      found =
          name == Py_None ? true : starts_with_norm(call_method(children, "get"_name, name).get());
      return !found;
    });
  }
  return found || ahead.outer == nullptr ? found : leads_to_norm(*ahead.outer);
}

Ref step(const Waiting& waiting, PyObject* callee, Ref value, const Ahead& ahead);

Ref through(const Waiting& waiting, PyObject* layers, Ref value, const Ahead& outer) {
  Ahead ahead{.layers = layers, .outer = &outer};
  python::for_each(items_of(layers), [&](PyObject* layer) {
    ++ahead.first;
    value = step(waiting, layer, std::move(value), ahead);
    return true;
  });
  return value;
}

Ref step_in_python(const Waiting& waiting, PyObject* callee, const Ref& value, bool to_norm) {
  const Ref ahead(
      PySequence_List((to_norm ? python::pack(Py_Ellipsis) : Ref(PyTuple_New(0))).get()));
  return call_method(python_side().chain, "step"_name, waiting.list(), waiting.place(), callee,
                     value, ahead);
}

Ref defer(const Waiting& waiting, const Module& norm, const Rule& rule, Ref value) {
  if (!is_pending(value)) value = waiting.add(value, Py_None);
  set_field(value, Field::layer, norm.object());
  set_field(value, Field::rule, rule.object());
  for (Py_ssize_t i = 0; i < PyTuple_Size(rule->tail); ++i) {
    value =
        step(waiting, Module(norm.object()).get(item(rule->tail, i)).get(), std::move(value), {});
  }
  return value;
}

// Whether the layer's output can wait for a norm. Python's `may_withhold_bias` says when.
bool may_wait(PyObject* weight, PyObject* bias, const Ref& input) {
  if (weight == nullptr || bias == nullptr || !is_plain_tensor(weight)) return false;
  // With no bias it waits only so that the norm can overwrite it.
  if (bias == Py_None) return !aoti_torch_grad_mode_is_enabled();
  if (!is_plain_tensor(bias)) return false;
  const Borrowed filters(weight);
  return Borrowed(bias)->dtype_code() == filters->dtype_code() &&
         Borrowed(input.get())->dim() == filters->dim();
}

Ref convolve(const Waiting& waiting, PyObject* callee, const Ref& input, const Ahead& ahead) {
  const auto to_norm = [&] { return leads_to_norm(ahead).value_or(false); };
  if (!is_plain_tensor(input.get())) return step_in_python(waiting, callee, input, to_norm());
  const Module layer(callee);
  const auto find = [&](PyObject* name) {
    PyObject* stored = layer.stored(name);
    return stored != nullptr ? Ref::to(stored) : Ref();
  };
  Ref weight = find("weight"_name), bias = find("bias"_name), output;
  const bool waits = may_wait(weight.get(), bias.get(), input) && to_norm();
  if (!layer.is_set("transposed"_name)) {
    if (!weight) weight = get(callee, "weight"_name);
    if (!bias) bias = get(callee, "bias"_name);
    output = call_method(callee, names().convolve, input, weight, waits ? Py_None : bias.get());
  } else if (waits) {
    output = call_method(python_side().pending, "convolve_without_bias"_name, callee, input);
  } else {
    output = call_method(callee, "forward"_name, input);
  }
  if (!waits) return output;
  Ref work = waiting.add(output, bias.get());
  set_field(work, Field::owns_input, Py_True);
  return work;
}

Ref why_not_fused(const Waiting& waiting, PyObject* callee) {
  if (!is_module(callee)) return waiting.reason("NEXT"_name, "function"_name);
  return waiting.reason(Module(callee).is_hooked() ? "NEXT_HAS_HOOKS"_name : "NEXT"_name,
                        get(python::type_of(callee), "__name__"_name).get());
}

// For a pending norm. Null if `callee` is no activation that it can take in: it has then run alone.
Ref fuse(const Waiting& waiting, const Ref& work, PyObject* callee,
         const std::optional<Fusion>& fusion) {
  if (!fusion) narrow_for(work, callee);
  Ref output = fusion ? waiting.activate(work, *fusion) : Ref();
  if (!output) waiting.result_of(work, why_not_fused(waiting, callee));
  return output;
}

Ref call_rewritten(const Ref& method, PyObject* args, PyObject* kwargs, PyObject* waiting) {
  const Ref keywords(kwargs != nullptr ? PyDict_Copy(kwargs) : PyDict_New());
  python::checked(PyDict_SetItem(keywords.get(), "_ridgeline_waiting"_name, waiting));
  return Ref(PyObject_Call(method.get(), args, keywords.get()));
}

// The class's own method.
Ref call_plain(PyObject* module, PyObject* name, const Ref& args, PyObject* kwargs) {
  const Ref all(PySequence_Concat(python::pack(module).get(), args.get()));
  return Ref(PyObject_Call(get(python::type_of(module), name).get(), all.get(), kwargs));
}

PyObject* input_of(const Ref& value) {
  return is_pending(value) ? field_of(value, Field::input) : value.get();
}

Ref call_parent(const Waiting& waiting, PyObject* callee, const Rule& rule, const Ref& value,
                PyObject* args, PyObject* kwargs) {
  const bool small = is_too_small(Module(callee), input_of(value));
  Ref all = python::pack(
      callee, !small && rule->takes_sum && is_sum(value) ? value : waiting.settle(value));
  if (args != nullptr) all = Ref(PySequence_Concat(all.get(), args));
  if (!small) return call_rewritten(Ref::to(rule->eager), all.get(), kwargs, waiting.list());
  waiting.flush();
  return Ref(PyObject_Call(get(python::type_of(callee), rule->name).get(), all.get(), kwargs));
}

Ref step(const Waiting& waiting, PyObject* callee, Ref value, const Ahead& ahead) {
  const LayerSpan span(callee);
  value = current(std::move(value));
  const Rule rule = rule_of(callee);
  if (rule->role == Role::sequence) return through(waiting, callee, std::move(value), ahead);
  if (is_transparent(callee, rule) &&
      (is_pending(value) || python::is_instance(value.get(), names().tensor.get()))) {
    return value;
  }
  if (rule->role == Role::permutation && is_pending(value) &&
      try_permutation(value, "permute"_name, python::pack(get(callee, "dims"_name)).get())) {
    return value;
  }
  if (is_pending_norm(value)) {
    const auto fusion = activation_of(callee, rule, nullptr, nullptr);
    if (Ref output = fuse(waiting, value, callee, fusion)) return output;
    value = current(std::move(value));
  }

  if (rule->role == Role::parent ||
      (rule->role == Role::formula && is_too_small(Module(callee), input_of(value))))
    return call_parent(waiting, callee, rule, value, nullptr, nullptr);
  if (is_sum(value) && (rule->role != Role::formula || has(value, Field::taken_by))) {
    value = waiting.settle(value);
  }
  waiting.make_way(callee, rule, value);
  value = current(std::move(value));
  if (rule->role == Role::formula) {
    const Ref work = try_defer_formula(waiting, Module(callee), rule, value);
    return work ? work : step_in_python(waiting, callee, value, false);
  }
  if (rule->role == Role::norm) {
    const Module norm(callee);
    PyObject* input = input_of(value);
    const bool biased = is_pending(value) && field_of(value, Field::input_bias) != Py_None;
    const bool usual = surely_fits(norm, rule, input) && !(biased && rule->may_synchronise) &&
                       !(is_pending(value) && has(value, Field::axis));
    return usual ? defer(waiting, norm, rule, value)
                 : step_in_python(waiting, callee, value, false);
  }
  value = waiting.settle(value);
  if (rule->role == Role::convolution) return convolve(waiting, callee, value, ahead);
  if (rule->role == Role::unknown) return python::call(callee, value);
  Ref output = call_method(callee, "forward"_name, value);
  if (rule->releases_from > 0 && is_dense_tensor(value.get()) &&
      Borrowed(value.get())->numel() >= rule->releases_from && needs_grad({&value, 1})) {
    call_method(get(python_side().chain, "pooling"_name), "release_input"_name, value, output);
  }
  return output;
}

// Borrowed, and None if there is none.
PyObject* first_argument(PyObject* args, PyObject* kwargs) {
  PyObject* first = Py_None;
  Py_ssize_t position = 0;
  if (PyTuple_Size(args) > 0) return item(args, 0);
  PyDict_Next(kwargs, &position, nullptr, &first);
  return first;
}

Ref run_method(const Ref& method, PyObject* args, PyObject* kwargs) {
  const Ref list(PyList_New(0)), place = get(method, "ridgeline_place"_name);
  const Waiting waiting(list.get(), place.get());
  Ref result;
  try {
    result = call_rewritten(method, args, kwargs, list.get());
    if (is_pending(result)) result = waiting.result_of(result, waiting.reason("LEAVES"_name));
  } catch (const python::Raised&) {
    // The plain model had run these layers before it raised.
    const python::HeldError error;
    waiting.finish_all("LEAVES"_name);
    throw;
  }
  waiting.finish_all("LEAVES"_name);
  return result;
}

}  // namespace

Ref enter(PyObject* /*self*/, Arguments arguments) {
  const Rule rule(Ref::to(arguments[0]));
  const Module module(arguments[1]);
  PyObject *args = arguments[2], *kwargs = arguments[3];
  if (is_too_small(module, first_argument(args, kwargs)))
    return call_plain(module.object(), rule->name, Ref::to(args), kwargs);
  if (in_compiled_code() || is_jit_tracing() || has_function_mode() ||
      !guards_hold(rule->guards, module, rule->name)) {
    return in_python("enter"_name, arguments);
  }
  if (rule->role != Role::norm && rule->role != Role::formula) {
    const Ref method = Ref::to(rule->eager);
    const Ref all(PySequence_Concat(python::pack(module.object()).get(), args));
    if (rule->role == Role::unknown) return Ref(PyObject_Call(method.get(), all.get(), kwargs));
    return run_method(method, all.get(), kwargs);
  }
  if (python::length(args) != 1 || is_true(kwargs)) return in_python("enter"_name, arguments);
  const Ref list(PyList_New(0)), input = Ref::to(item(args, 0));
  const Waiting waiting(list.get(), ""_name);
  Ref work;
  if (rule->role == Role::formula) {
    work = try_defer_formula(waiting, module, rule, input);
  } else if (surely_fits(module, rule, input.get())) {
    work = defer(waiting, module, rule, input);
  }
  if (!work) return in_python("enter"_name, arguments);
  const Ref reason = module.is_hooked() ? get(python_side().norms, "HOOKED"_name) : python::none();
  return waiting.result_of(work, reason);
}

Ref run(PyObject* /*self*/, Arguments arguments) {
  return run_method(Ref::to(arguments[0]), arguments[1], arguments[2]);
}

Ref call(PyObject* /*self*/, Arguments arguments) {
  if (has_function_mode()) return in_python("call"_name, arguments);
  const Ref layers(PySequence_List(arguments[2]));
  python::checked(PyList_Reverse(layers.get()));
  return through(Waiting(arguments), layers.get(), Ref::to(arguments[3]),
                 {.owner = arguments[4], .names_of_children = arguments[5]});
}

Ref call_each(PyObject* /*self*/, Arguments arguments) {
  if (has_function_mode()) return in_python("call_each"_name, arguments);
  const Waiting waiting(arguments);
  const Ahead ahead{.owner = arguments[4], .names_of_children = arguments[5]};
  Ref value = Ref::to(arguments[3]);
  if (is_stock_container(arguments[2])) return through(waiting, arguments[2], value, ahead);
  waiting.flush();
  python::for_each(arguments[2], [&](PyObject* layer) {
    value = step(waiting, layer, std::move(value), ahead);
    waiting.flush();
    return true;
  });
  return value;
}

Ref call_with(PyObject* /*self*/, Arguments arguments) {
  const Waiting waiting(arguments);
  PyObject *callee = arguments[2], *args = arguments[4], *kwargs = arguments[5];
  const Ref value = current(Ref::to(arguments[3]));
  if (is_pending_norm(value)) {
    const auto fusion = activation_of(callee, {}, args, kwargs);
    if (Ref output = fuse(waiting, value, callee, fusion)) return output;
  }
  if (const Rule rule = has_function_mode() ? Rule() : rule_of(callee);
      rule->role == Role::parent) {
    const LayerSpan span(callee);
    return call_parent(waiting, callee, rule, current(value), args, kwargs);
  }
  const Ref all(PySequence_Concat(python::pack(waiting.settle(value)).get(), args));
  waiting.flush();
  return Ref(PyObject_Call(callee, all.get(), kwargs));
}

Ref call_tensor_method(PyObject* /*self*/, Arguments arguments) {
  const Waiting waiting(arguments);
  Ref value = current(Ref::to(arguments[2]));
  if (is_pending(value) && !is_sum(value)) {
    return try_permutation(value, arguments[3], arguments[4])
               ? value
               : in_python("call_method"_name, arguments);
  }
  value = waiting.settle(value);
  waiting.flush();
  return Ref(PyObject_CallObject(get(value, arguments[3]).get(), arguments[4]));
}

Ref multiply(PyObject* /*self*/, Arguments arguments) {
  if (Waiting(arguments).size() > 0) return in_python("multiply"_name, arguments);
  return Ref(PyNumber_Multiply(current(Ref::to(arguments[2])).get(), arguments[3]));
}

Ref add(PyObject* /*self*/, Arguments arguments) {
  const Waiting waiting(arguments);
  for (PyObject* term : arguments.subspan(2, 2)) {
    if (is_sum(Ref::to(term))) waiting.settle(Ref::to(term));
  }
  Ref left = current(Ref::to(arguments[2])), right = current(Ref::to(arguments[3]));
  const bool in_place = arguments[4] == Py_True;
  if (is_pending_norm(left) || (is_pending(left) && !is_pending(right))) {
    const Ref term = waiting.result_of(right, waiting.reason("SECOND_TERM"_name));
    if (waiting.absorb(left, term)) return left;
  } else if (waiting.size() == 0) {
    if (Ref sum = in_place ? Ref() : waiting.add_sum(left, right)) return sum;
    return Ref((in_place ? PyNumber_InPlaceAdd : PyNumber_Add)(left.get(), right.get()));
  } else if (!in_place && is_pending_norm(right) && !has(right, Field::formula) &&
             waiting.absorb(right, left)) {
    return right;
  }
  return in_python("add"_name, arguments);
}

Ref settle(PyObject* /*self*/, Arguments arguments) {
  return Waiting(arguments).settle(Ref::to(arguments[2]));
}

Ref share(PyObject* self, Arguments arguments) {
  Ref value = Ref::to(arguments[2]);
  const auto term = [&](Field field) { return Ref::to(field_of(value, field)); };
  if (!is_sum(value) || (arguments[3] != Py_True &&
                         needs_grad(std::array{term(Field::input), term(Field::residual)}))) {
    return settle(self, arguments);
  }
  set_field(value, Field::shared, Py_True);
  return value;
}

Ref flush(PyObject* /*self*/, Arguments arguments) {
  Waiting(arguments).flush();
  return python::none();
}

Ref leave(PyObject* self, Arguments arguments) {
  Ref value = settle(self, arguments);
  Waiting(arguments).flush();
  return value;
}

Ref expect(PyObject* /*self*/, Arguments arguments) {
  const Waiting waiting(arguments);
  PyObject* type = python::type_of(arguments[2]);
  if (PyTuple_Size(arguments[3]) == 0) {
    waiting.flush();
  } else if (waiting.size() > 0 && (type == names().tensor.get() ||
                                    !python::checked(PySequence_Contains(arguments[3], type)))) {
    return in_python("expect"_name, arguments);
  }
  return Ref::to(arguments[2]);
}

Ref iterate(PyObject* /*self*/, Arguments arguments) {
  return is_stock_container(arguments[2]) ? items_of(arguments[2])
                                          : in_python("iterate"_name, arguments);
}

Ref attribute(PyObject* /*self*/, Arguments arguments) {
  PyObject *owner = arguments[2], *name = arguments[3];
  if (is_module(owner) && PyUnicode_Check(name)) {
    if (PyObject* value = Module(owner).stored(name)) return Ref::to(value);
  }
  const bool harmless = Waiting(arguments).size() == 0 || PyModule_Check(owner);
  return harmless && arguments.size() == 4 ? get(owner, name)
                                           : in_python("attribute"_name, arguments);
}

}  // namespace ridgeline::pytorch::chain
