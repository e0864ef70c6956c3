// The work that waits during a rewritten method, as in _accelerate/pending.py.
#pragma once

#include "rules.h"

// After Python.h.
#include <structmember.h>

namespace ridgeline::pytorch {

/// What the eager path hands over to, or takes its words from. Never freed.
struct PythonSide {
  Ref chain, pending, norms, readers, pending_class;
  const PyMemberDef* fields;
};

Ref bind_chain(PyObject* self, Arguments arguments);
const PythonSide& python_side();

inline bool is_pending(const Ref& value) {
  return python::type_of(value.get()) == python_side().pending_class.get();
}

/// The slots of Python's `Pending`, in their order there.
enum class Field : std::uint8_t {
  activation,
  axis,
  dtype,
  formula,
  input,
  input_bias,
  layer,
  owns_input,
  residual,
  result,
  rule,
  scale,
  shared,
  shift,
  sum,
  taken_by
};

/// Borrowed.
PyObject* field_of(const Ref& work, Field field);
void set_field(const Ref& work, Field field, PyObject* value);

inline bool has(const Ref& work, Field field) { return field_of(work, field) != Py_None; }

inline bool is_pending_norm(const Ref& value) {
  return is_pending(value) && has(value, Field::layer);
}

inline bool is_sum(const Ref& value) {
  return is_pending(value) && !has(value, Field::layer) && has(value, Field::residual);
}

/// The result, if the work has been done meanwhile.
Ref current(Ref value);

/// Python's list of pending work, and the line that is being run.
class Waiting {
 public:
  Waiting(PyObject* list, PyObject* place) : list_(list), place_(place) {}
  explicit Waiting(Arguments arguments) : Waiting(arguments[0], arguments[1]) {}

  PyObject* list() const { return list_; }
  PyObject* place() const { return place_; }
  Py_ssize_t size() const { return PyList_Size(list_); }

  /// For `explain`. `name` is that of a template in pending.py.
  Ref reason(PyObject* name, PyObject* subject = ""_name) const;

  Ref add(const Ref& input, PyObject* input_bias) const;
  /// Null if it cannot wait.
  Ref add_sum(const Ref& left, const Ref& right) const;
  void remove(const Ref& work) const;
  Ref result_of(const Ref& value, const Ref& reason) const;
  void finish_all(PyObject* reason_name) const;
  Ref settle(const Ref& value) const;
  void flush() const { finish_all("OVERTAKEN"_name); }

  /// What stands for the activation's output. Null if `work` has had to run alone.
  Ref activate(const Ref& work, const Fusion& fusion) const;

  /// Takes in a residual or an embedding, if that is surely allowed. After false, Python decides.
  bool absorb(const Ref& work, const Ref& term) const;

  /// Finishes the work that `callee(value)` may not overtake, save that of `value` itself.
  void make_way(PyObject* callee, const Rule& rule, const Ref& value) const;

 private:
  Ref finish(const Ref& work, const Ref& reason, const Fusion& fusion) const;

  PyObject *list_, *place_;
};

}  // namespace ridgeline::pytorch
