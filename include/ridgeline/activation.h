#pragma once

#include <cstdint>

namespace ridgeline {

enum class Activation : std::uint8_t { none, relu, leaky_relu, silu, gelu };

}  // namespace ridgeline
