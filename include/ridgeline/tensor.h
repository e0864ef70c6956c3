#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

namespace ridgeline {

enum class DType : std::uint8_t {
  float16,
  bfloat16,
  float32,
  float64,
  int64,
  uint8,
  int8,
  int32,
  float8_e4m3fn
};

/// The dtype in which arithmetic on `dtype` is done, and statistics are saved.
constexpr DType wide_dtype(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

constexpr int element_bytes(DType dtype) {
  switch (dtype) {
    case DType::uint8:
    case DType::int8:
    case DType::float8_e4m3fn:
      return 1;
    case DType::float16:
    case DType::bfloat16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    default:
      return 8;
  }
}

enum class DeviceType : std::uint8_t { cpu, cuda };

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

using Dims = std::vector<std::int64_t>;

/// Memory that the caller owns. Strides count elements and are not negative.
template <class Void>
struct BasicTensorView {
  Void* data = nullptr;
  DType dtype = DType::float32;
  Dims sizes{};
  Dims strides{};
  Device device{};

  template <class Const>
    requires(std::is_same_v<Const, const void> && !std::is_const_v<Void>)
  operator BasicTensorView<Const>() const {
    return {data, dtype, sizes, strides, device};
  }
};

using TensorView = BasicTensorView<void>;
using ConstTensorView = BasicTensorView<const void>;

/// Strides of a dense tensor whose last axis is the fastest.
inline Dims contiguous_strides(const Dims& sizes) {
  Dims strides(sizes.size(), 1);
  for (auto axis = sizes.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * sizes[axis - 1];
  }
  return strides;
}

}  // namespace ridgeline
