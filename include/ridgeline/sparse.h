// 2:4 sparse matrices: of each four neighbours in a row, at most two are not zero.
//
// The dtypes are float16, bfloat16, float32, int8 and float8_e4m3fn. Results must not overlap other
// arguments. Bad arguments throw std::invalid_argument before anything is written; CUDA failures
// throw std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "ridgeline/activation.h"
#include "ridgeline/context.h"
#include "ridgeline/export.h"
#include "ridgeline/tensor.h"

namespace ridgeline {

/// A packed matrix, in memory that the caller owns: `sparse_packed_bytes` long, and aligned to 16.
/// The bytes are the same on every device, but not in every release. Store the bitmask layout.
template <class Void>
struct BasicSparseView {
  Void* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t rows = 0, columns = 0;
  Device device{};

  template <class Const>
    requires(std::is_same_v<Const, const void> && !std::is_const_v<Void>)
  operator BasicSparseView<Const>() const {
    return {data, dtype, rows, columns, device};
  }
};

using SparseView = BasicSparseView<void>;
using ConstSparseView = BasicSparseView<const void>;

RIDGELINE_API std::size_t sparse_packed_bytes(std::int64_t rows, std::int64_t columns, DType dtype);

/// Changes whenever the packed bytes do.
RIDGELINE_API int sparse_packing_version();

/// For the next three functions, which check their input's values and so wait for the device.
RIDGELINE_API std::size_t sparse_conversion_workspace(Device device);

/// Keeps the two largest magnitudes of each four; ties keep the first. Refuses NaN.
RIDGELINE_API void sparse_prune(const ConstTensorView& dense, const TensorView& pruned,
                                const Context& context);

/// Refuses a matrix that is not 2:4.
RIDGELINE_API void sparse_compress(const ConstTensorView& dense, const SparseView& sparse,
                                   const Context& context);

/// The `sparse-24-bitmask` layout. `values` is (rows, columns / 2). `bitmask` is uint8, with a bit
/// per column, lowest first, and exactly two set in each four.
RIDGELINE_API void sparse_from_bitmask(const ConstTensorView& values,
                                       const ConstTensorView& bitmask, const SparseView& sparse,
                                       const Context& context);

RIDGELINE_API void sparse_to_bitmask(const ConstSparseView& sparse, const TensorView& values,
                                     const TensorView& bitmask, const Context& context);

RIDGELINE_API void sparse_to_dense(const ConstSparseView& sparse, const TensorView& dense,
                                   const Context& context);

struct SparseOptions {
  /// One more factor of the sums.
  double scale = 1;
  /// Leaky ReLU's slope is 0.01. An int32 result takes only ReLU.
  Activation activation = Activation::none;
  /// Takes a floating input for an 8-bit weight, and quantises it with a scale per token.
  bool quantize_input = false;
  /// Zero chooses. Others come from a search, and hold for one release, dtype and kind of device.
  int algorithm = 0;
};

/// activation(input @ transpose(weight) * weight_scale * input_scale + bias)
struct SparseLinearArgs {
  /// (..., columns), in the weight's dtype.
  ConstTensorView input{};
  ConstSparseView weight{};
  /// (..., rows), its leading axes evenly spaced. float16, bfloat16, float32, the weight's dtype,
  /// or int32 for int8. Eight-bit and integer results round half to even, and saturate.
  TensorView output{};
  /// A value per row of the weight. The scale may also be one for all.
  std::optional<ConstTensorView> bias{}, weight_scale{};
  /// float32: one for all, or a value per token, evenly spaced.
  std::optional<ConstTensorView> input_scale{};
};

/// activation(alpha * (a @ b) + bias), with dtypes as above.
struct SparseMatmulArgs {
  ConstSparseView a{};
  /// (a's columns, n). Used in place if its first axis is the contiguous one.
  ConstTensorView b{};
  /// (a's rows, n), with any strides.
  TensorView output{};
  /// A value per row of `a`. Alpha may also be one for all.
  std::optional<ConstTensorView> bias{}, alpha{};
};

RIDGELINE_API std::size_t sparse_linear_workspace(const SparseLinearArgs& args,
                                                  const SparseOptions& options);
RIDGELINE_API void sparse_linear(const SparseLinearArgs& args, const SparseOptions& options,
                                 const Context& context);

RIDGELINE_API std::size_t sparse_matmul_workspace(const SparseMatmulArgs& args,
                                                  const SparseOptions& options);
RIDGELINE_API void sparse_matmul(const SparseMatmulArgs& args, const SparseOptions& options,
                                 const Context& context);

/// The algorithms are numbered from one to this.
RIDGELINE_API int sparse_algorithm_count(DType dtype, Device device);

/// Times every algorithm, on a GPU with a cold cache, and returns the fastest. Writes the output,
/// and waits for the device.
RIDGELINE_API std::size_t sparse_search_workspace(const SparseMatmulArgs& args,
                                                  const SparseOptions& options);
RIDGELINE_API int sparse_search(const SparseMatmulArgs& args, const SparseOptions& options,
                                const Context& context);

}  // namespace ridgeline
