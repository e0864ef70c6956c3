#pragma once

#include "core/number.h"

namespace ridgeline {

/// A small strided matrix whose dtype is known only at run time: parameters and statistics.
/// Kernels touch these once per channel, so a branch costs less than more instantiations would.
struct Table {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t row_stride = 0;  // zero if all rows are the same
  int64_t column_stride = 0;

  RIDGELINE_INLINE explicit operator bool() const { return data != nullptr; }

  template <class A>
  RIDGELINE_INLINE A get(int64_t row, int64_t column, A if_absent = 0) const {
    // No early return: without branches, the GPU overlaps the loads from several tables.
    const int64_t at = row * row_stride + column * column_stride;
    A value = if_absent;
    if (data != nullptr && dtype == DType::float32) value = static_cast<const float*>(data)[at];
    if constexpr (sizeof(A) == 8) {
      if (data != nullptr && dtype == DType::float64) value = static_cast<const double*>(data)[at];
    } else {
      const bool is_short = data != nullptr && dtype != DType::float32;
      const std::uint16_t bits = is_short ? static_cast<const std::uint16_t*>(data)[at] : 0;
      const A widened = dtype == DType::float16 ? widen(Half{bits}) : widen(BFloat16{bits});
      value = is_short ? widened : value;
    }
    return value;
  }

  /// For a table known to be present and to hold A.
  template <class A>
  RIDGELINE_INLINE A& at(int64_t row, int64_t column) const {
    return static_cast<A*>(data)[row * row_stride + column * column_stride];
  }

  template <class A>
  RIDGELINE_INLINE void set(int64_t row, int64_t column, A value) const {
    if (data == nullptr) return;
    const int64_t at = row * row_stride + column * column_stride;
    if (dtype == DType::float32) {
      static_cast<float*>(data)[at] = static_cast<float>(value);
    } else if constexpr (sizeof(A) == 8) {
      static_cast<double*>(data)[at] = value;
    } else {
      static_cast<std::uint16_t*>(data)[at] =
          dtype == DType::float16 ? narrow<Half>(value).bits : narrow<BFloat16>(value).bits;
    }
  }
};

}  // namespace ridgeline
