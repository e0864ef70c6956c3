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
  parent
};

struct Rule {
  Ref object;
  Role role = Role::unknown;
  /// The callee has weight norm's hook, which does nothing for a call that is not observed.
  bool weight_normed = false;

  Ref operator[](PyObject* field) const { return python::get(object, field); }
};

struct Fusion {
  Activation activation = Activation::none;
  double negative_slope = 0;
  Ref slope = python::none();
};

/// Takes the Python module, and the class of weight norm's hook.
Ref bind_rules(PyObject* self, Arguments arguments);

Rule with_role(Ref object);

bool guards_hold(const Ref& guards, const Module& module, PyObject* own_method = nullptr);

/// Unknown unless a call would do just what the rule says.
Rule rule_of(PyObject* callee);

bool is_transparent(PyObject* callee, const Rule& rule);

/// What `callee(x, *args, **kwargs)` is, if it can be fused. The last two may be null.
std::optional<Fusion> activation_of(PyObject* callee, const Rule& rule, PyObject* args,
                                    PyObject* kwargs);

/// Whether iterating over it runs no code of the user's.
bool is_stock_container(PyObject* object);

}  // namespace ridgeline::pytorch
