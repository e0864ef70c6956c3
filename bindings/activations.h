// Activations by name, for frameworks that store an op's attributes in their graphs.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "ridgeline/activation.h"

namespace ridgeline {

inline Activation activation_named(std::string_view name) {
  if (name == "none") return Activation::none;
  if (name == "relu") return Activation::relu;
  if (name == "leaky_relu") return Activation::leaky_relu;
  if (name == "silu") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  if (name == "relu6") return Activation::relu6;
  if (name == "hardswish") return Activation::hardswish;
  if (name == "prelu") return Activation::prelu;
  throw std::invalid_argument("activation is unknown, got '" + std::string(name) + "'");
}

}  // namespace ridgeline
