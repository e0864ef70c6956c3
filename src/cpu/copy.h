#pragma once

#include "core/layout.h"
#include "ridgeline/context.h"

namespace ridgeline::cpu {

void copy(const StridedCopy& copy, ThreadPool* threads);

}  // namespace ridgeline::cpu
