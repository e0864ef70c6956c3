// A checkpoint that is mapped into memory can put a float at an odd address. PyTorch lets that
// pass and the core does not, so such a tensor is copied for the length of the call.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "tensors.h"

namespace ridgeline::pytorch {

template <class T>
bool is_misaligned(const T& value) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return reinterpret_cast<std::uintptr_t>(value.const_data_ptr()) % value.element_size() != 0;
  } else if constexpr (std::is_same_v<T, MaybeTensor>) {
    return value && is_misaligned(*value);
  } else if constexpr (std::is_same_v<T, std::vector<Tensor>>) {
    return std::ranges::any_of(value, is_misaligned<Tensor>);
  }
  return false;
}

template <class T>
T realigned(T value) {
  if constexpr (std::is_same_v<T, Tensor>) {
    if (is_misaligned(value)) value = torch::stable::clone(value);
  } else if constexpr (std::is_same_v<T, MaybeTensor>) {
    if (value) value = realigned(*value);
  } else if constexpr (std::is_same_v<T, std::vector<Tensor>>) {
    for (Tensor& tensor : value) tensor = realigned(tensor);
  }
  return value;
}

/// Only if the values differ: evaluation writes nothing, and the file may be read-only.
inline void write_back(MaybeTensor original, const MaybeTensor& copy) {
  if (!original || !copy || !is_misaligned(*original)) return;
  using torch::stable::detail::from;
  StableIValue stack[] = {from(*original), from(*copy)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::equal", "", stack, TORCH_ABI_VERSION));
  if (!torch::stable::detail::to<bool>(stack[0])) torch::stable::copy_(*original, *copy);
}

/// `op`, which writes the arguments at the positions `kWritten`.
template <auto op, int... kWritten>
struct Realigned;

template <class Result, class... Args, Result (*op)(Args...), int... kWritten>
struct Realigned<op, kWritten...> {
  static Result call(Args... args) {
    if (!(is_misaligned(args) || ...)) return op(args...);
    const std::tuple copies{realigned(args)...};
    const auto finish = [&] {
      (write_back(std::get<kWritten>(std::tie(args...)), std::get<kWritten>(copies)), ...);
    };
    if constexpr (std::is_void_v<Result>) {
      std::apply(op, copies);
      finish();
    } else {
      Result result = std::apply(op, copies);
      finish();
      return result;
    }
  }
};

/// Registers a kernel.
template <auto op, int... kWritten>
void implement(torch::stable::detail::StableLibrary& library, const char* name) {
  using Kernel = Realigned<op, kWritten...>;
  library.impl(name, TORCH_BOX(&Kernel::call));
}

}  // namespace ridgeline::pytorch
