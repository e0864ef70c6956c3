// Room on the GPU for NCCL's kernels, once the program has a process group that runs them.
#pragma once

#include <optional>

#include "python/object.h"

namespace ridgeline::pytorch {

/// Takes PyTorch's dict of process groups, and a function that returns the reserve for them.
python::Ref watch_process_groups(PyObject* self, python::Arguments arguments);

/// Empty where RIDGELINE_RESERVED_SMS decides. The caller need not hold Python's lock.
std::optional<int> reserve_for_collectives();

}  // namespace ridgeline::pytorch
