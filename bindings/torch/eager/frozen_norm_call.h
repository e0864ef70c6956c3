// One call of frozen batch norm on plain tensors, past the dispatcher and with autograd's two
// passes in C++. It follows _norm/frozen.py, and leaves it all that is unusual.
#pragma once

#include "../frozen_norm.h"
#include "internals.h"

namespace ridgeline::pytorch::frozen {

/// Null if Python must take the call. The caller rules out tracers.
Ref try_call(const std::array<Ref, kOperands>& operands, const FrozenNormOptions& options,
             DType out_dtype);

/// The autograd function's `forward`.
Ref save(PyObject* self, Arguments arguments);

/// Takes that function's `apply`, the class of its nodes, and Python's `gradients`.
Ref bind_autograd(PyObject* self, Arguments arguments);

}  // namespace ridgeline::pytorch::frozen
