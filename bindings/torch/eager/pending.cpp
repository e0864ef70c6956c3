#include "pending.h"

#include <algorithm>

#include "formula.h"
#include "layer.h"
#include "layer_span.h"

namespace ridgeline::pytorch {
namespace {

using python::call_method;
using python::get;

const PythonSide* bound = nullptr;

Ref to_python(const Fusion& fusion) {
  return call_method(bound->pending, "Activation"_name,
                     python::from_integer(static_cast<int>(fusion.activation)),
                     python::from_real(fusion.negative_slope), fusion.slope);
}

PyObject*& slot_of(const Ref& work, Field field) {
  const Py_ssize_t offset = bound->fields[static_cast<int>(field)].offset;
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(work.get()) + offset);
}

bool has_same_type(TensorRef first, TensorRef second) {
  return first.dtype_code() == second.dtype_code() && first.device() &&
         first.device() == second.device();
}

// The usual case of `obstacle_to` in Python. After false, that decides.
bool surely_takes(const Ref& work, const Fusion& fusion) {
  if (fusion.activation == Activation::relu || fusion.activation == Activation::leaky_relu) {
    return true;
  }
  if (field_of(work, Field::residual) != Py_None) return false;
  if (fusion.slope.get() == Py_None) return true;
  if (!is_plain_tensor(field_of(work, Field::input)) || is_autocasting()) return false;
  const Borrowed input(field_of(work, Field::input)), slope(fusion.slope.get());
  return has_same_type(*input, *slope) && slope->dim() <= 1 &&
         (slope->numel() == 1 || slope->numel() == input->sizes()[1]);
}

bool share_a_buffer(const Module& first, const Module& second) {
  const auto buffers = [](const Module& module) {
    return call_method(module.get(names().buffers), "values"_name);
  };
  bool shared = false;
  python::for_each(buffers(first), [&](PyObject* own) {
    python::for_each(buffers(second), [&](PyObject* other) {
      shared = own != Py_None && own == other;
      return !shared;
    });
    return !shared;
  });
  return shared;
}

// The usual cases of `make_way` in Python. After false, that decides.
bool surely_overtakes(PyObject* callee, const Rule& rule, PyObject* input, const Ref& work) {
  if (is_sum(work)) return false;
  const Module module(callee);
  const bool normalises = rule->role == Role::norm;
  if (normalises) {
    const auto is_apart = [&](Field field) {
      return is_surely_no_statistic(field_of(work, field), module, rule);
    };
    if (has(work, Field::formula) || has(work, Field::scale) || rule->may_synchronise ||
        !surely_fits(module, rule, input) || !is_apart(Field::input) ||
        !is_apart(Field::residual)) {
      return false;
    }
  } else {
    PyObject* in_place = module.own("inplace"_name);
    const bool reads =
        rule->role == Role::convolution || rule->role == Role::reader ||
        (rule->role == Role::activation && (in_place == nullptr || in_place == Py_False));
    if (!reads || python::type_of(callee) != rule->owner || !is_dense_tensor(input)) return false;
  }
  if (!is_pending_norm(work) || has(work, Field::formula)) return true;
  const Module layer(field_of(work, Field::layer));
  return is_surely_no_statistic(input, layer, Rule(Ref::to(field_of(work, Field::rule)))) &&
         !(normalises && share_a_buffer(module, layer));
}

}  // namespace

Ref bind_chain(PyObject* /*self*/, Arguments arguments) {
  const Ref type = get(arguments[1], "Pending"_name);
  void* fields = PyType_GetSlot(reinterpret_cast<PyTypeObject*>(type.get()), Py_tp_members);
  bound = new PythonSide{Ref::to(arguments[0]),
                         Ref::to(arguments[1]),
                         Ref::to(arguments[2]),
                         Ref::to(arguments[3]),
                         type,
                         static_cast<const PyMemberDef*>(fields)};
  return python::none();
}

const PythonSide& python_side() { return *bound; }

PyObject* field_of(const Ref& work, Field field) { return slot_of(work, field); }

void set_field(const Ref& work, Field field, PyObject* value) {
  Py_XDECREF(std::exchange(slot_of(work, field), Py_NewRef(value)));
}

Ref current(Ref value) {
  const bool done = is_pending(value) && field_of(value, Field::result) != Py_None;
  return done ? Ref::to(field_of(value, Field::result)) : std::move(value);
}

Ref Waiting::reason(PyObject* name, PyObject* subject) const {
  return python::pack(place_, get(bound->pending, name), subject);
}

Ref Waiting::add(const Ref& input, PyObject* input_bias) const {
  Ref work(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(bound->pending_class.get()), 0));
  for (int field = 0; field <= static_cast<int>(Field::taken_by); ++field) {
    set_field(work, static_cast<Field>(field), Py_None);
  }
  set_field(work, Field::input, input.get());
  set_field(work, Field::input_bias, input_bias);
  set_field(work, Field::owns_input, Py_False);
  set_field(work, Field::shared, Py_False);
  python::checked(PyList_Append(list_, work.get()));
  return work;
}

// As `can_wait_as_sum` in Python.
Ref Waiting::add_sum(const Ref& left, const Ref& right) const {
  const auto is_tensor = [](const Ref& term) {
    return python::type_of(term.get()) == names().tensor.get();
  };
  if (!is_tensor(left) || !is_tensor(right) || has_function_mode()) return {};
  const Borrowed first(left.get()), second(right.get());
  if (!first.is_dense() || !second.is_dense() ||
      !std::ranges::equal(first->sizes(), second->sizes()) ||
      !std::ranges::equal(first->strides(), second->strides()) || !first->device() ||
      first->device() != second->device()) {
    return {};
  }
  const DType own = first->dtype().value_or(DType::int64),
              other = second->dtype().value_or(DType::int64);
  if (std::max(own, other) > DType::float64 ||
      (own != other && std::max(own, other) != DType::float32))
    return {};
  Ref sum = add(own < other ? right : left, Py_None);
  set_field(sum, Field::residual, (own < other ? left : right).get());
  return sum;
}

void Waiting::remove(const Ref& work) const {
  python::checked(PySequence_DelItem(list_, PySequence_Index(list_, work.get())));
}

Ref Waiting::finish(const Ref& work, const Ref& reason, const Fusion& fusion) const {
  const LayerSpan span(field_of(work, Field::layer), LayerSpan::Entry::resumption);
  if (!has(work, Field::taken_by)) remove(work);
  const auto read = [&](Field field) { return Ref::to(field_of(work, field)); };
  const LayerInputs inputs{read(Field::input), read(Field::input_bias), read(Field::residual),
                           field_of(work, Field::owns_input) == Py_True};
  Ref output;
  if (has(work, Field::scale) || has(work, Field::taken_by)) {
    // Python's.
  } else if (has(work, Field::formula)) {
    output = try_formula(work, reason.get());
  } else if (is_pending_norm(work)) {
    const Module layer(field_of(work, Field::layer));
    output = try_layer(layer, Rule(read(Field::rule)), inputs, fusion, reason.get());
  } else if (is_sum(work)) {
    output = Ref(PyNumber_Add(inputs.input.get(), inputs.residual.get()));
  } else if (inputs.input_bias.get() == Py_None) {
    output = inputs.input;
  }
  if (!output) {
    return call_method(bound->pending, "finish"_name, list_, work, reason, to_python(fusion));
  }
  for (const Ref& each : {has(work, Field::sum) ? read(Field::sum) : work, work}) {
    for (const Field field :
         {Field::input, Field::input_bias, Field::residual, Field::sum, Field::taken_by}) {
      set_field(each, field, Py_None);
    }
  }
  return output;
}

Ref Waiting::result_of(const Ref& value, const Ref& reason) const {
  Ref result = current(value);
  if (!is_pending(result)) return result;
  result = finish(value, reason, {});
  set_field(value, Field::result, result.get());
  return result;
}

void Waiting::finish_all(PyObject* reason_name) const {
  while (size() > 0) result_of(Ref::to(PyList_GetItem(list_, 0)), reason(reason_name));
}

Ref Waiting::settle(const Ref& value) const {
  return is_pending(value) ? result_of(value, reason("NEEDED"_name)) : value;
}

Ref Waiting::activate(const Ref& work, const Fusion& fusion) const {
  if (has(work, Field::formula)) {
    const Ref fusions = get(bound->pending, "fusions"_name);
    const Ref taken = call_method(fusions, "take_activation"_name, work, to_python(fusion));
    return taken.get() == Py_True ? work : Ref();
  }
  if (!surely_takes(work, fusion)) {
    const Ref obstacle = call_method(bound->pending, "obstacle_to"_name, work, to_python(fusion));
    if (obstacle.get() != Py_None) {
      result_of(work, python::pack(place_, obstacle, ""_name));
      return {};
    }
  }
  return finish(work, python::none(), fusion);
}

bool Waiting::absorb(const Ref& work, const Ref& term) const {
  if (size() == 1 && has(work, Field::formula)) return try_residual(work, term);
  if (size() != 1 || has(work, Field::axis) || !is_plain_tensor(term.get()) ||
      !is_plain_tensor(field_of(work, Field::input))) {
    return false;
  }
  const Borrowed input(field_of(work, Field::input)), added(term.get());
  if (!added.is_dense() || !has_same_type(*input, *added)) return false;
  const auto sizes = added->sizes();
  if (is_pending_norm(work)) {
    // With these strides it is as large as the input, and so no view of the running statistics.
    const bool alike = std::ranges::equal(sizes, input->sizes()) &&
                       std::ranges::equal(added->strides(), input->strides()) &&
                       std::ranges::count(added->strides(), 0) == 0;
    if (!alike || field_of(work, Field::residual) != Py_None) return false;
    set_field(work, Field::residual, term.get());
    return true;
  }
  PyObject* bias = field_of(work, Field::input_bias);
  if (!is_plain_tensor(bias) || Borrowed(bias)->dim() != 1 || sizes.size() != input->dim() ||
      !std::ranges::equal(sizes.first(2), input->sizes().first(2)) ||
      std::ranges::count(sizes.subspan(2), 1) != std::ssize(sizes) - 2) {
    return false;
  }
  const Ref rows = call_method(term, "flatten"_name, python::from_integer(1));
  set_field(work, Field::input_bias, Ref(PyNumber_Add(bias, rows.get())).get());
  return true;
}

void Waiting::make_way(PyObject* callee, const Rule& rule, const Ref& value) const {
  const Py_ssize_t others = size() - (is_pending(value) ? 1 : 0);
  if (others == 0) return;
  if (rule->role == Role::unknown || rule->role == Role::permutation) {
    settle(value);
    flush();
    return;
  }
  if (others == 1) {
    const Ref other = Ref::to(PyList_GetItem(list_, PyList_GetItem(list_, 0) == value.get()));
    PyObject* input = is_pending(value) ? field_of(value, Field::input) : value.get();
    if (surely_overtakes(callee, rule, input, other)) return;
  }
  call_method(bound->pending, "make_way"_name, list_, place_, callee, rule.object(), value);
}

}  // namespace ridgeline::pytorch
