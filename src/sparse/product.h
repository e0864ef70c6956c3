// One product as kernels see it. A token is one vector of the dense operand.
#pragma once

#include <cstddef>

#include "ridgeline/activation.h"
#include "sparse/packing.h"

namespace ridgeline::sparse {

/// A value per row of the weight, read a few times a thread, in any dtype.
struct RowValues {
  const void* data = nullptr;
  DType dtype = DType::float32;
  int64_t stride = 0;

  RIDGELINE_INLINE const void* address(int64_t row) const {
    return static_cast<const std::byte*>(data) + row * stride * element_bytes(dtype);
  }

  template <class A>
  RIDGELINE_INLINE A get(int64_t row, A if_absent) const {
    if (data == nullptr) return if_absent;
    const void* at = address(row);
    switch (dtype) {
      case DType::float16:
        return widen(*static_cast<const Half*>(at));
      case DType::bfloat16:
        return widen(*static_cast<const BFloat16*>(at));
      case DType::int8:
        return widen(*static_cast<const std::int8_t*>(at));
      case DType::int32:
        return static_cast<A>(*static_cast<const std::int32_t*>(at));
      case DType::float8_e4m3fn:
        return widen(*static_cast<const Float8*>(at));
      default:
        return *static_cast<const float*>(at);
    }
  }
};

/// Which neighbours in the output are adjacent and aligned, so that one store serves both.
enum class Pairing : std::uint8_t { none, rows, tokens };

inline constexpr float kLeakySlope = 0.01F;

/// What happens to the sums.
struct Epilogue {
  int64_t rows = 0, tokens = 0;
  double scale = 1;
  RowValues row_scale{}, bias{};
  const float* token_scale = nullptr;
  int64_t token_scale_stride = 0;
  Activation activation = Activation::none;

  void* output = nullptr;
  DType dtype = DType::float32;
  int64_t row_stride = 0, token_stride = 0;
  Pairing pairing = Pairing::none;

  RIDGELINE_INLINE bool changes_sums() const {
    return scale != 1 || row_scale.data != nullptr || bias.data != nullptr ||
           token_scale != nullptr || activation != Activation::none;
  }
};

/// Each token's columns are contiguous. On a GPU each token also starts on a pack boundary.
struct Tokens {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t count = 0, columns = 0;
  int64_t pitch = 0;  // bytes

  RIDGELINE_INLINE int64_t token_bytes() const { return columns * element_bytes(dtype); }

  template <class T>
  RIDGELINE_INLINE T* at(int64_t token) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(data) + token * pitch);
  }
};

struct Product {
  const std::byte* weight;
  Packing packing;
  Tokens input;
  Epilogue epilogue;
};

}  // namespace ridgeline::sparse
