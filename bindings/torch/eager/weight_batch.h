// Computes a model's normalised weights together, for the length of one outermost call.
// _weight_norm/batching.py says which ones may be, and computes them.
#pragma once

#include "internals.h"

namespace ridgeline::pytorch {

/// Takes a `Batching` from that file, then a function, its arguments and its keyword arguments.
Ref call_batched(PyObject* self, Arguments arguments);

/// Takes a `Source`, and returns its weight, or None if the layer must compute its own.
Ref batched_weight(PyObject* self, Arguments arguments);

}  // namespace ridgeline::pytorch
