// A layer or RMS norm as kernels see it, and the arithmetic that both devices share.
//
// Every tensor is a matrix of rows by columns. A *segment* is a run of rows with the same scale and
// shift, so within one, all parameters fold into a gain and an offset for each column.
#pragma once

#include <cstddef>

#include "core/activation.h"
#include "core/divisor.h"
#include "core/table.h"

namespace ridgeline::row_norm {

/// Enough for a transposed view of attention's heads: sample, head and token.
inline constexpr int kRowAxes = 3;

struct Matrix {
  void* data = nullptr;
  DType dtype = DType::float32;
  bool even = true;                  // the first stride serves all rows
  int64_t row_bytes[kRowAxes] = {};  // the stride of each row axis, from the fastest
  int64_t column_stride = 0;

  RIDGELINE_INLINE explicit operator bool() const { return data != nullptr; }

  /// For a parameter, whose rows are all the same.
  RIDGELINE_INLINE Table columns() const { return {data, dtype, 0, column_stride}; }
};

template <class A>
struct Affine {
  A gain, offset;
};

/// What both passes have.
struct Problem {
  int64_t rows = 0, width = 0;
  Divisor inner, middle;  // the sizes of the two fastest row axes
  int64_t segments = 1, segment_rows = 1;
  /// Each row has its own scale and shift. All rows then count as one segment, without either.
  bool modulated_by_row = false;
  /// Neighbours in memory are in neighbouring rows, as across the channels of (N, C, H, W).
  bool across = false;
  /// Every tensor can be accessed 16 bytes at a time, and is float32 or of `short_dtype`.
  bool packed = false;
  DType short_dtype = DType::float32;
  bool centred = false;  // layer norm
  double share = 0;      // one over the width
  double eps = 0, max_inverse_deviation = 0, weight_offset = 0, scale_offset = 0;
  Activation activation = Activation::none;
  double negative_slope = 0;

  Matrix input, weight, bias, input_bias, scale, shift, inverse_deviation, mean;

  RIDGELINE_INLINE Table line(const Matrix& matrix, int64_t row) const {
    const int64_t* strides = matrix.row_bytes;
    int64_t bytes = row * strides[0];
    if (!matrix.even) [[unlikely]] {
      const int64_t rest = row / inner, outer = rest / middle;
      bytes = (row - rest * inner) * strides[0] + (rest - outer * middle) * strides[1] +
              outer * strides[2];
    }
    return {static_cast<std::byte*>(matrix.data) + bytes, matrix.dtype, 0, matrix.column_stride};
  }

  template <class A>
  RIDGELINE_INLINE A invert(A variance) const {
    const A inverse = quick_inverse_root((variance < 0 ? 0 : variance) + static_cast<A>(eps));
    const auto most = static_cast<A>(max_inverse_deviation);
    return inverse > most ? most : inverse;
  }

  /// From the weight and the bias alone.
  template <class A>
  RIDGELINE_INLINE Affine<A> own_affine(int64_t column) const {
    const A gain = weight.columns().get<A>(0, column) + static_cast<A>(weight_offset);
    return {weight ? gain : 1, bias.columns().get<A>(0, column)};
  }

  template <class A>
  RIDGELINE_INLINE A segment_factor(int64_t segment, int64_t column) const {
    if (!scale || modulated_by_row) return 1;
    return line(scale, segment).get<A>(0, column) + static_cast<A>(scale_offset);
  }

  /// With the scale and shift of a segment, where `segment` is any of its rows.
  template <class A>
  RIDGELINE_INLINE Affine<A> segment_affine(int64_t segment, int64_t column) const {
    const Affine<A> own = own_affine<A>(column);
    const A factor = segment_factor<A>(segment, column);
    return {own.gain * factor, own.offset * factor + line(shift, segment).get<A>(0, column)};
  }
};

/// Takes dy, the gradient of the normalised value y, to that of the sum.
template <class A>
struct RowGradient {
  RowGradient() = default;

  /// From the row's sums of dy * y and of dy.
  RIDGELINE_INLINE RowGradient(const Problem& call, A inverse, A dy_y, A dy) : inverse(inverse) {
    const A share = -inverse * static_cast<A>(call.share);
    // A deviation at its floor does not depend on the input.
    along = inverse == static_cast<A>(call.max_inverse_deviation) ? 0 : dy_y * share;
    constant = call.centred ? dy * share : 0;
  }

  RIDGELINE_INLINE A operator()(A dy, A y) const { return dy * inverse + (y * along + constant); }

  A inverse, along, constant;
};

struct ForwardCall : Problem {
  Matrix add, output, sum;
  /// What the sum is rounded to, if there is an `add` or a `sum`.
  DType sum_dtype = DType::float32;
};

/// Backward's sums over rows. dz is the gradient before the activation, and y the normalised input.
enum Sum : std::uint8_t { kDzY, kDz, kDx, kSums };

struct BackwardCall : Problem {
  Matrix grad_output, grad_sum, grad_input, grad_add;
  Matrix grad_weight, grad_bias, grad_input_bias, grad_scale, grad_shift;

  /// A segment's rows are divided into chunks. Each leaves the first `sums` of `Sum` in `partials`,
  /// which is [segments][chunks][sums][width].
  int64_t chunks = 0;
  int sums = 0;
  void* partials = nullptr;

  template <class A>
  RIDGELINE_INLINE A* partial(int64_t part, int sum) const {
    return static_cast<A*>(partials) + (part * sums + sum) * width;
  }

  RIDGELINE_INLINE bool wants_segment_gradients() const {
    return !modulated_by_row && (grad_scale || grad_shift);
  }

  /// From one segment's totals.
  template <class A>
  RIDGELINE_INLINE void write_segment_gradients(int64_t segment, int64_t column,
                                                const A* totals) const {
    const Affine<A> own = own_affine<A>(column);
    line(grad_scale, segment).set(0, column, own.gain * totals[kDzY] + own.offset * totals[kDz]);
    line(grad_shift, segment).set(0, column, totals[kDz]);
  }

  /// From the totals of all segments, the first two weighted by `segment_factor`.
  template <class A>
  RIDGELINE_INLINE void write_parameter_gradients(int64_t column, const A* totals) const {
    grad_weight.columns().set(0, column, totals[kDzY]);
    grad_bias.columns().set(0, column, totals[kDz]);
    grad_input_bias.columns().set(0, column, totals[kDx]);
  }
};

}  // namespace ridgeline::row_norm
