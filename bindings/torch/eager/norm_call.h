// One call of a norm on plain tensors, past the dispatcher and with autograd's two passes in C++.
// It follows _norm/route.py and _norm/autograd.py, and leaves them all that is unusual.
#pragma once

#include "../norm.h"
#include "internals.h"

namespace ridgeline::pytorch {

/// The tensors are Python's, and None where they are absent.
struct NormCall {
  std::array<Ref, kOperands> operands;
  std::array<Ref, kTracked> running;
  NormOptions options;
  /// Nothing else can see the input's memory, so it may become the output.
  bool owns_input = false;
};

/// Null, with nothing written, if Python must take the call. The caller rules out tracers.
Ref try_norm(const NormCall& call);

/// Takes Python's `Operands`, `Running` and `Options`, and returns the output or None.
Ref run_norm(PyObject* self, Arguments arguments);

/// The autograd function's `forward`.
Ref norm_forward(PyObject* self, Arguments arguments);

/// Takes that function's `apply`, the class of its nodes, and Python's `gradients`.
Ref bind_autograd(PyObject* self, Arguments arguments);

}  // namespace ridgeline::pytorch
