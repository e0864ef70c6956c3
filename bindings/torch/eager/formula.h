// The usual calls of a layer, RMS or frozen norm, as in _accelerate/formulas.py and fusions.py.
#pragma once

#include "pending.h"

namespace ridgeline::pytorch {

/// The pending norm of `value`, which may itself be pending. After null, Python decides.
Ref try_defer_formula(const Waiting& waiting, const Module& norm, const Rule& rule,
                      const Ref& value);

/// Takes `work.method(*arguments)` in, if that is a permutation which it can follow.
bool try_permutation(const Ref& work, PyObject* method, PyObject* arguments);

/// Takes in frozen batch norm's residual, if it has the result's dtype. After false, Python
/// decides.
bool try_residual(const Ref& work, const Ref& term);

/// Has a pending norm write the dtype that `callee` would cast its result to.
void narrow_for(const Ref& work, PyObject* callee);

/// Notes the call for `explain`. Returns null, with nothing written, if Python must take it.
Ref try_formula(const Ref& work, PyObject* reason);

}  // namespace ridgeline::pytorch
