// Hooks the nodes of a backward pass, so that each one's time goes to where it was made.
#pragma once

#include "tracer.h"

namespace ridgeline::python {

/// Takes a tracer, a list of the graph's last nodes, and a spare tensor. Returns the pass, and
/// whether it has reached all nodes.
Ref begin_backward(PyObject* module, Arguments args);

Ref end_backward(PyObject* module, Arguments args);

}  // namespace ridgeline::python
