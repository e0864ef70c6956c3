// Runs a norm layer with its usual settings, as _accelerate/norms.py and _norm/layer.py do.
#pragma once

#include "rules.h"

namespace ridgeline::pytorch {

/// True proves that the layer takes this input. After false, Python decides.
bool surely_fits(const Module& layer, const Rule& rule, PyObject* input);

/// True proves that the tensor, or None, is no view of the layer's running statistics.
bool is_surely_no_statistic(PyObject* tensor, const Module& layer, const Rule& rule);

/// What the layer is called with. The bias and the residual may be None.
struct LayerInputs {
  Ref input, input_bias, residual;
  bool owns_input;
};

/// Notes the call for `explain`, with `reason` if nothing more was fused. Returns null, with
/// nothing written, if Python must take the call.
Ref try_layer(const Module& layer, const Rule& rule, const LayerInputs& inputs,
              const Fusion& fusion, PyObject* reason);

}  // namespace ridgeline::pytorch
