#include "formula.h"

#include <algorithm>

#include "direct.h"
#include "frozen_norm_call.h"
#include "row_norm_call.h"

namespace ridgeline::pytorch {
namespace {

using python::from_bool;
using python::from_integer;
using python::get;
using python::item;
using python::to_integer;

constexpr int kFrozen = 2;

DType to_dtype(PyObject* dtype) {
  const Ref floats = get(python_side().pending, "FLOATS"_name);
  return static_cast<DType>(to_integer(python::call_method(floats, "index"_name, dtype).get()));
}

// An attribute that the trace has read. For a tensor, `value` is the dtype.
struct AttributeRead {
  PyObject *name, *value;
  std::optional<Dims> sizes;
};

// What Python's `Formula` holds, read once. That object owns this one, and all that it points to.
struct FormulaFacts {
  std::vector<Guard> guards;
  std::vector<AttributeRead> reads;
  rows::Options options;
  PyObject* names;
  std::optional<Dims> sizes;

  bool is_frozen() const { return static_cast<int>(options.norm.kind) == kFrozen; }
};

FormulaFacts read_formula(PyObject* formula) {
  const Ref sizes = get(formula, "sizes"_name);
  FormulaFacts facts{read_guards(get(formula, "guards"_name).get()),
                     {},
                     rows::to_options(get(formula, "options"_name).get()),
                     get(formula, "names"_name).get(),
                     sizes.get() != Py_None ? std::optional(to_dims(sizes.get())) : std::nullopt};
  python::for_each(get(formula, "reads"_name), [&](PyObject* read) {
    PyObject* value = item(read, 1);
    if (PyTuple_Check(value) && PyObject_HasAttr(value, "dtype"_name) != 0) {
      facts.reads.push_back({item(read, 0), item(value, 0), to_dims(item(value, 1))});
    } else {
      facts.reads.push_back({item(read, 0), value, {}});
    }
    return true;
  });
  return facts;
}

const FormulaFacts& facts_of(PyObject* formula) {
  Ref facts = get(formula, "facts"_name);
  if (facts.get() == Py_None) {
    facts = python::box(read_formula(formula));
    python::set(formula, "facts"_name, facts);
  }
  return python::unbox<FormulaFacts>(facts.get());
}

bool still_reads(const Module& norm, const AttributeRead& read, Device device, bool frozen) {
  PyObject* value = norm.stored(read.name);
  if (value == nullptr) return false;
  if (!read.sizes) {
    return python::type_of(value) == python::type_of(read.value) &&
           python::equal(value, read.value);
  }
  if (!is_plain_tensor(value) || get(value, "dtype"_name).get() != read.value) return false;
  const Borrowed tensor(value);
  return std::ranges::equal(tensor->sizes(), *read.sizes) && tensor->device() == device &&
         (!frozen || get(value, "requires_grad"_name).get() == Py_False);
}

bool has_whole_rows(TensorRef input, const RowNormOptions& options) {
  return input.strides()[options.first_axis + options.axis_count - 1] == 1;
}

// The usual case of `formula_for` in Python. Borrowed, or null.
PyObject* known_formula(const Module& norm, PyObject* input) {
  PyObject* known = norm.own("_ridgeline_formulas"_name);
  if (known == nullptr || !is_dense_tensor(input) || is_observed() ||
      norm.own("_ridgeline_was_in_mode"_name) != nullptr || is_tracing_before_dispatch()) {
    return nullptr;
  }
  if (aoti_torch_grad_mode_is_enabled() &&
      python::call_method(input, "is_inference"_name).get() == Py_True)
    return nullptr;
  const Borrowed x(input);
  const auto dtype = x->dtype();
  const auto device = x->device();
  if (!dtype || *dtype > DType::float64 || !device || x->numel() == 0) return nullptr;
  const std::int64_t key = static_cast<int>(*dtype) + (device->type == DeviceType::cuda ? 4 : 0) +
                           (is_autocasting(device->type) ? 8 : 0) + 16 * std::ssize(x->sizes());
  PyObject* formula = python::entry(known, from_integer(key).get());
  if (formula == nullptr || get(formula, "obstacle"_name).get() != Py_None) return nullptr;

  const FormulaFacts& facts = facts_of(formula);
  const RowNormOptions& options = facts.options.norm;
  const auto holds = [&](const AttributeRead& read) {
    return still_reads(norm, read, *device, facts.is_frozen());
  };
  if (options.kind == RowNormKind::rms && facts.options.contiguous && !has_whole_rows(*x, options))
    return nullptr;
  const bool fits =
      guards_hold(facts.guards, norm, "forward"_name) && std::ranges::all_of(facts.reads, holds) &&
      (!facts.sizes || std::ranges::equal(*facts.sizes, x->sizes().subspan(options.first_axis,
                                                                           options.axis_count)));
  return fits ? formula : nullptr;
}

std::int64_t channel_axis(const Ref& convolved) {
  return has(convolved, Field::axis) ? to_integer(field_of(convolved, Field::axis)) : 1;
}

// The usual cases of `takes_before` in Python.
bool surely_takes_before(const FormulaFacts& facts, const Ref& work) {
  const RowNormOptions& options = facts.options.norm;
  const Borrowed input(field_of(work, Field::input));
  if (is_sum(work)) {
    return !facts.is_frozen() && has_whole_rows(*input, options);
  }
  if (!has(work, Field::input_bias)) return true;
  return !facts.is_frozen() && options.axis_count == 1 &&
         options.first_axis == channel_axis(work) &&
         is_plain_tensor(field_of(work, Field::input_bias)) &&
         Borrowed(field_of(work, Field::input_bias))->dim() == 1;
}

// As in readers.py.
bool casts_input(PyObject* callee) {
  if (callee == nullptr || !is_module(callee)) return false;
  const Rule rule = rule_of(callee);
  if (rule->role == Role::convolution || rule->owner == names().linear.get()) {
    PyObject* weight = Module(callee).stored("weight"_name);
    return weight != nullptr && is_plain_tensor(weight);
  }
  if (!runs_own_forward(Module(callee))) return false;
  const Ref name = python::call_method(python_side().readers, "sole_reader"_name,
                                       get(python::type_of(callee), "forward"_name));
  return name.get() != Py_None && casts_input(Module(callee).stored(name.get()));
}

DType dtype_of(const Ref& work, const FormulaFacts& facts) {
  return has(work, Field::dtype) ? to_dtype(field_of(work, Field::dtype)) : facts.options.out_dtype;
}

Ref parameter_of(const Module& norm, const FormulaFacts& facts, Py_ssize_t index) {
  PyObject* name = item(facts.names, index);
  if (name == Py_None) return python::none();
  Ref tensor = norm.get(name);
  if (!facts.sizes || std::ranges::equal(Borrowed(tensor.get())->sizes(), *facts.sizes))
    return tensor;
  return python::call_method(tensor, "reshape"_name,
                             python::from_vector(*facts.sizes, from_integer));
}

}  // namespace

Ref try_defer_formula(const Waiting& waiting, const Module& norm, const Rule& rule,
                      const Ref& value) {
  const bool waits = is_pending(value);
  const Ref input = waits ? Ref::to(field_of(value, Field::input)) : value;
  PyObject* formula = known_formula(norm, input.get());
  if (formula == nullptr || (waits && !surely_takes_before(facts_of(formula), value))) return {};

  Ref work = waiting.add(input, waits ? field_of(value, Field::input_bias) : Py_None);
  set_field(work, Field::layer, norm.object());
  set_field(work, Field::rule, rule.object());
  set_field(work, Field::formula, formula);
  if (waits) waiting.remove(value);
  if (is_sum(value)) {
    set_field(work, Field::sum, value.get());
    set_field(value, Field::taken_by, work.get());
  } else if (waits) {
    set_field(value, Field::input, Py_None);
  }
  return work;
}

bool try_permutation(const Ref& work, PyObject* method, PyObject* arguments) {
  const Ref fusions = get(python_side().pending, "fusions"_name);
  return python::call_method(fusions, "take_permutation"_name, work, method, arguments).get() ==
         Py_True;
}

bool try_residual(const Ref& work, const Ref& term) {
  const FormulaFacts& facts = facts_of(field_of(work, Field::formula));
  if (!facts.is_frozen() || has(work, Field::residual) || has(work, Field::activation) ||
      !is_dense_tensor(term.get()))
    return false;
  const Borrowed input(field_of(work, Field::input)), added(term.get());
  if (added->dtype() != dtype_of(work, facts) || added->device() != input->device() ||
      !std::ranges::equal(added->sizes(), input->sizes()))
    return false;
  set_field(work, Field::residual, term.get());
  return true;
}

void narrow_for(const Ref& work, PyObject* callee) {
  if (!has(work, Field::formula) || !is_autocasting()) return;
  const bool on_cuda = get(field_of(work, Field::input), "is_cuda"_name).get() == Py_True;
  const DeviceType device = on_cuda ? DeviceType::cuda : DeviceType::cpu;
  if (dtype_of(work, facts_of(field_of(work, Field::formula))) == DType::float32 &&
      is_autocasting(device) && casts_input(callee)) {
    set_field(work, Field::dtype, autocast_dtype(device).get());
  }
}

Ref try_formula(const Ref& work, PyObject* reason) {
  const FormulaFacts& facts = facts_of(field_of(work, Field::formula));
  const Module norm(field_of(work, Field::layer));
  const auto read = [](const Ref& from, Field field) { return Ref::to(field_of(from, field)); };
  const Ref sum = read(work, Field::sum);
  const bool adds = has(work, Field::sum);

  rows::Options options = facts.options;
  options.out_dtype = dtype_of(work, facts);
  options.returns_sum = adds && field_of(sum, Field::shared) == Py_True;
  if (has(work, Field::axis)) options.norm.first_axis = to_integer(field_of(work, Field::axis));
  if (PyObject* activation = field_of(work, Field::activation); activation != Py_None) {
    options.norm.activation = static_cast<Activation>(to_integer(item(activation, 0)));
    options.norm.negative_slope = python::to_real(item(activation, 1));
  }
  const Ref input = read(work, Field::input);
  const auto parameter = [&](int index) { return parameter_of(norm, facts, index); };
  Ref output, summed;
  if (facts.is_frozen()) {
    output =
        frozen::try_call({input, read(work, Field::residual), parameter(0), parameter(1),
                          parameter(2), parameter(3)},
                         {options.norm.eps, options.norm.activation, options.norm.negative_slope},
                         options.out_dtype);
  } else {
    std::tie(output, summed) = rows::try_call(
        {input, parameter(0), parameter(1), read(work, Field::input_bias),
         adds ? read(sum, Field::residual) : python::none(), python::none(), python::none()},
        options);
  }
  if (!output) return {};
  if (options.returns_sum) set_field(sum, Field::result, summed.get());

  if (PyObject* seen = norm.own("_ridgeline_calls"_name)) {
    const bool cast = element_bytes(options.out_dtype) < element_bytes(facts.options.out_dtype);
    const Ref record = python::pack(from_enum(options.norm.activation),
                                    from_bool(adds || has(work, Field::residual)),
                                    from_integer(has(work, Field::input_bias) ? 1 : 0), ""_name,
                                    reason, Py_False, from_bool(cast));
    python::checked(PySet_Add(seen, record.get()));
  }
  return output;
}

}  // namespace ridgeline::pytorch
