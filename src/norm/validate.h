#pragma once

#include "core/check.h"
#include "norm/problem.h"

namespace ridgeline::norm {

const char* op_name(NormKind kind, bool backward);

/// A rank's part of a batch may be a single value.
enum class Batch : std::uint8_t { whole, part };

/// Each throws std::invalid_argument, or describes the problem.
Description validate(const Checker& check, const ConstTensorView& input, const NormOptions& options,
                     Batch batch = Batch::whole);
Description validate(const Checker& check, const NormForwardArgs& args, const NormOptions& options,
                     Batch batch = Batch::whole);
Description validate(const Checker& check, const NormBackwardArgs& args, const NormOptions& options,
                     Batch batch = Batch::whole);

void validate_mask(const Checker& check, const ConstTensorView& valid, const Dims& input_sizes);

}  // namespace ridgeline::norm
