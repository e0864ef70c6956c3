// One call of layer or RMS norm on plain tensors, past the dispatcher and with autograd's two
// passes in C++. It follows _row_norm/route.py and _row_norm/autograd.py, and leaves them all that
// is unusual.
#pragma once

#include "../row_norm.h"
#include "internals.h"

namespace ridgeline::pytorch::rows {

/// Python's tensors, and None where they are absent.
using Objects = std::array<Ref, kOperands>;

/// The output, and the sum or None. The output is null if Python must take the call. The caller
/// rules out tracers.
std::pair<Ref, Ref> try_call(const Objects& operands, const Options& options);

Options to_options(PyObject* tuple);

/// Takes Python's `Operands` and `Options`, and returns the output and the sum, or None.
Ref run(PyObject* self, Arguments arguments);

/// The autograd function's `forward`.
Ref save(PyObject* self, Arguments arguments);

/// Takes that function's `apply`, the class of its nodes, and Python's `gradients`.
Ref bind_autograd(PyObject* self, Arguments arguments);

}  // namespace ridgeline::pytorch::rows
