// Follows the GPU memory that PyTorch has in use.
#pragma once

#include <cstdint>
#include <span>

namespace ridgeline::python {

/// From now on, and for good. It takes each device's bytes so far, and returns whether it can.
bool follow_allocator(std::span<const std::int64_t> bytes_in_use);

}  // namespace ridgeline::python
