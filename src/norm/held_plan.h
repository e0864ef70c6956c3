#pragma once

#include <optional>

#include "core/gpu.h"
#include "norm/call.h"
#include "norm/split.h"
#include "norm/tuning.h"

namespace ridgeline::norm {

/// Empty where the held kernel cannot run, or would not pay. The tensors must be aligned.
std::optional<HeldSplit> plan_held(const Problem& problem, Stages stages, const Gpu& gpu,
                                   const Tuning& tuning, int most_shares);

}  // namespace ridgeline::norm
