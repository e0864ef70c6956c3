#pragma once

#include <cstdint>
#include <stdexcept>

#include "core/layout.h"
#include "core/number.h"
#include "core/text.h"
#include "ridgeline/context.h"

namespace ridgeline {

inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

/// Checks the arguments of one op. Each error names the op and the argument.
struct Checker {
  const char* op;
  Device device;

  template <class... Parts>
  void require(bool holds, const Parts&... message) const {
    if (!holds) [[unlikely]] {
      throw std::invalid_argument(concat(op, ": ", message...));
    }
  }

  /// The view describes memory on the op's device.
  template <class Void>
  void view(const char* name, const BasicTensorView<Void>& view) const {
    require(view.device == device, name, " must be on ", device, ", got ", view.device);
    require(view.sizes.size() <= kMaxRank, name, " must have at most ", kMaxRank, " axes, got ",
            view.sizes.size());
    require(view.strides.size() == view.sizes.size(), name, " must have a stride per axis, got ",
            view.strides, " for the shape ", view.sizes);
    const bool empty = element_count(view.sizes) == 0;
    for (std::size_t axis = 0; axis < view.sizes.size(); ++axis) {
      require(view.sizes[axis] >= 0 && view.strides[axis] >= 0, name,
              " must have no negative size or stride, got ", view.sizes, " and ", view.strides);
      if constexpr (!std::is_const_v<Void>) {
        require(empty || view.sizes[axis] == 1 || view.strides[axis] > 0, name,
                " is written, so it must not be broadcast, got the strides ", view.strides);
      }
    }
    require(empty || view.data != nullptr, name, " must have data, got a null pointer");
    require(is_aligned(view.data, element_bytes(view.dtype)), name, " must be aligned for ",
            view.dtype, ", got the address ", view.data);
  }

  template <class Void>
  void tensor(const char* name, const BasicTensorView<Void>& given, const Dims& sizes,
              DType dtype) const {
    view(name, given);
    require(given.sizes == sizes, name, " must have the shape ", sizes, ", got ", given.sizes);
    require(given.dtype == dtype, name, " must be ", dtype, ", got ", given.dtype);
  }

  /// For kernels that take any mix of 16 and 32 bits, or float64 alone.
  void mixable(const char* name, DType dtype, DType input) const {
    const bool doubles = input == DType::float64;
    require(is_floating(dtype) && (dtype == DType::float64) == doubles, name, " must be ",
            doubles ? "float64" : "float16, bfloat16 or float32", " for ", input, " input, got ",
            dtype);
  }

  void workspace(const Context& context, std::size_t bytes) const {
    const std::size_t given = context.workspace != nullptr ? context.workspace_bytes : 0;
    require(given >= bytes, "workspace must hold ", bytes, " bytes, got ", given);
    require(is_aligned(context.workspace, kPackBytes), "workspace must be aligned to ", kPackBytes,
            " bytes, got the address ", context.workspace);
  }
};

}  // namespace ridgeline
