// The functions of _accelerate/chain.py, with the same arguments, for plain tensors in eager mode.
// That file states the rule. These follow it, and hand it whatever is unusual.
#pragma once

#include "internals.h"

namespace ridgeline::pytorch::chain {

Ref enter(PyObject* self, Arguments arguments);
Ref run(PyObject* self, Arguments arguments);
Ref call(PyObject* self, Arguments arguments);
Ref call_each(PyObject* self, Arguments arguments);
Ref call_with(PyObject* self, Arguments arguments);
/// Python's `call_method`.
Ref call_tensor_method(PyObject* self, Arguments arguments);
Ref multiply(PyObject* self, Arguments arguments);
Ref share(PyObject* self, Arguments arguments);
Ref add(PyObject* self, Arguments arguments);
Ref settle(PyObject* self, Arguments arguments);
Ref flush(PyObject* self, Arguments arguments);
Ref leave(PyObject* self, Arguments arguments);
Ref attribute(PyObject* self, Arguments arguments);
Ref iterate(PyObject* self, Arguments arguments);
Ref expect(PyObject* self, Arguments arguments);

}  // namespace ridgeline::pytorch::chain
