#pragma once

#include <array>

#include "realign.h"

namespace ridgeline::pytorch {

/// Reads an op's arguments off the dispatcher's stack, and keeps its tensors alive.
class Stack {
 public:
  explicit Stack(StableIValue* values) : values_(values), next_(values) {}

  template <class T>
  T take() {
    return torch::stable::detail::to<T>(*next_++);
  }

  TensorRef take_tensor() { return kept_.emplace_back(realigned(take<Tensor>())); }

  MaybeRef take_optional(bool written = false) {
    const auto tensor = take<MaybeTensor>();
    if (!tensor) return {};
    const Tensor& aligned = kept_.emplace_back(realigned(*tensor));
    if (written) written_.emplace_back(*tensor, aligned);
    return aligned;
  }

  /// All but the first are optional.
  template <std::size_t N>
  std::array<MaybeRef, N> take_tensors() {
    std::array<MaybeRef, N> tensors{take_tensor()};
    for (std::size_t i = 1; i < N; ++i) tensors[i] = take_optional();
    return tensors;
  }

  /// Returns those that are present, as a list.
  void give(std::span<const MaybeTensor> results) {
    for (const auto& [original, aligned] : written_) write_back(original, aligned);
    std::vector<Tensor> list;
    for (const MaybeTensor& result : results) {
      if (result) list.push_back(*result);
    }
    values_[0] = torch::stable::detail::from(list);
  }

 private:
  StableIValue* values_;
  StableIValue* next_;
  std::vector<Tensor> kept_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

}  // namespace ridgeline::pytorch
