#pragma once

#include "core/check.h"
#include "ridgeline/weight_norm.h"

namespace ridgeline::weight_norm {

/// Stands for the axis where one norm covers the whole tensor.
inline constexpr int kWhole = -1;

/// Each throws std::invalid_argument, or returns the axis, counted from the front.
int validate(const Checker& check, const WeightNormForwardArgs& args);
int validate(const Checker& check, const WeightNormBackwardArgs& args);

}  // namespace ridgeline::weight_norm
