// One call from XLA, as the core wants to see it.
#pragma once

#include <xla/ffi/api/ffi.h>

#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ridgeline/context.h"
#include "ridgeline/tensor.h"

namespace ridgeline::jax {

namespace ffi = xla::ffi;

/// XLA has no optional buffers, so the attribute `buffers` names those that came, results last.
class Call {
 public:
  using Allocate = std::function<void*(std::size_t bytes)>;

  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes,
       Device device, Context context, Allocate allocate);

  std::optional<TensorView> find(std::string_view name) const;
  TensorView get(std::string_view name) const;

  template <class T>
  T attribute(std::string_view name) const {
    const auto value = attributes_.get<T>(name);
    if (!value.has_value()) throw std::invalid_argument(std::string(name) + " must be given");
    return *value;
  }

  /// Its workspace lasts until the handler returns.
  Context context(std::size_t workspace_bytes) const;

 private:
  std::map<std::string, TensorView, std::less<>> buffers_;
  ffi::Dictionary attributes_;
  Context context_;
  Allocate allocate_;
};

}  // namespace ridgeline::jax
