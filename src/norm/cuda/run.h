#pragma once

#include "norm/plan.h"

namespace ridgeline::norm {

/// Instantiated in several files, so that they compile side by side.
template <class T, class AnyCall>
void run_on_gpu(const AnyCall& call, const Plan& plan, int device, void* stream);

}  // namespace ridgeline::norm
