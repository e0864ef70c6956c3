// Tells quickly whether a call or a model has changed, before each replay of a CUDA graph.
// _graphs/snapshot.py chooses what to look at, and keeps it alive so that no address is reused.
#pragma once

#include "internals.h"

namespace ridgeline::pytorch {

/// Takes a list of objects and a list of collections. Returns the addresses of the objects' classes
/// and attributes, and of the collections' items, as bytes.
Ref fingerprint_objects(PyObject* self, Arguments arguments);

/// Takes a list of dense tensors. Returns where and how each one is laid out, as bytes.
Ref fingerprint_tensors(PyObject* self, Arguments arguments);

/// Takes a call's `args` and `kwargs`. Returns the names, the tensors' shapes and dtypes and the
/// scalars' values, as bytes. It is None if there is any other argument, or a tracer.
Ref fingerprint_arguments(PyObject* self, Arguments arguments);

}  // namespace ridgeline::pytorch
