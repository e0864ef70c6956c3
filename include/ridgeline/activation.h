#pragma once

#include <cstdint>

namespace ridgeline {

/// The last three are for the norms only. `prelu` is a leaky ReLU whose slope is a tensor.
enum class Activation : std::uint8_t {
  none,
  relu,
  leaky_relu,
  silu,
  gelu,
  relu6,
  hardswish,
  prelu
};

}  // namespace ridgeline
