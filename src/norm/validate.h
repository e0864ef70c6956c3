#pragma once

#include "core/check.h"
#include "norm/problem.h"

namespace ridgeline::norm {

const char* op_name(NormKind kind, bool backward);

/// Each throws std::invalid_argument, or describes the problem.
Description validate(const Checker& check, const ConstTensorView& input,
                     const NormOptions& options);
Description validate(const Checker& check, const NormForwardArgs& args, const NormOptions& options);
Description validate(const Checker& check, const NormBackwardArgs& args,
                     const NormOptions& options);

}  // namespace ridgeline::norm
