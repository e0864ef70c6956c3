// Reads the rules of _accelerate/rules.py, which say what a callee is and while that holds.
#pragma once

#include <optional>

#include "module.h"
#include "ridgeline/activation.h"

namespace ridgeline::pytorch {

/// As in _accelerate/rules.py.
enum class Role : std::uint8_t {
  unknown,
  norm,
  activation,
  convolution,
  sequence,
  dropout,
  reader,
  parent,
  formula,
  permutation
};

/// While `owner.name is value`. With no owner it is about the module's class.
struct Guard {
  PyObject *owner, *name, *value;
  /// The owner's, if that is a Python module.
  PyObject* globals;
  /// Reads the attribute, if it is a function's code or defaults.
  PyObject* (*getter)(PyObject*);
};

/// What Python's `Rule` holds, read once. That object owns this one, and all that it points to.
struct Facts {
  Role role = Role::unknown;
  int code = 0;
  std::vector<Guard> guards{};
  std::int64_t releases_from = 0;
  std::size_t least_rank = 0, most_rank = 0;
  bool may_synchronise = false, takes_sum = false;
  PyObject *owner = nullptr, *name = nullptr, *required = nullptr, *parameters = nullptr;
  PyObject *probability = nullptr, *tail = nullptr, *eager = nullptr;
};

class Rule {
 public:
  Rule() = default;
  explicit Rule(Ref object);

  PyObject* object() const { return object_.get(); }
  const Facts* operator->() const { return facts_; }

 private:
  static inline const Facts kUnknown{};

  Ref object_;
  const Facts* facts_ = &kUnknown;
};

struct Fusion {
  Activation activation = Activation::none;
  double negative_slope = 0;
  Ref slope = python::none();
};

/// Takes the Python module, and the class of weight norm's hook.
Ref bind_rules(PyObject* self, Arguments arguments);

/// They point into the list.
std::vector<Guard> read_guards(PyObject* list);

bool guards_hold(std::span<const Guard> guards, const Module& module,
                 PyObject* own_method = nullptr);

/// The rule of the callee's `forward`, whose guards may not hold.
Rule likely_rule(PyObject* callee);

/// Unknown unless a call would do just what the rule says.
Rule rule_of(PyObject* callee);

/// Whether a call of it does what its class's `forward` does, and no more.
bool runs_own_forward(const Module& module);

/// As `is_faster_plain` in Python, outside the compiler.
bool is_too_small(const Module& module, PyObject* input);

bool is_transparent(PyObject* callee, const Rule& rule);

/// What `callee(x, *args, **kwargs)` is, if it can be fused. The last two may be null.
std::optional<Fusion> activation_of(PyObject* callee, const Rule& rule, PyObject* args,
                                    PyObject* kwargs);

/// Whether iterating over it runs no code of the user's.
bool is_stock_container(PyObject* object);

}  // namespace ridgeline::pytorch
