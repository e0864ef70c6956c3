// Describes a call's tensors as matrices. Most views serve as they are, since each matrix has its
// own strides. The others get a dense stand-in in the workspace.
#pragma once

#include "core/staging.h"
#include "row_norm/call.h"
#include "row_norm/validate.h"

namespace ridgeline::row_norm {

class Arrangement {
 public:
  /// The kernels follow the layout of `leader`. It, and all that is added, must outlive this.
  template <class Void>
  Arrangement(const BasicTensorView<Void>& leader, AxisRange span)
      : sizes_(leader.sizes), strides_(leader.strides), device_(leader.device), span_(span) {
    tensors_.reserve(kMostTensors);
  }

  /// A view with the input's rank, or with that of a row.
  template <class Void>
  void add(Matrix& matrix, const BasicTensorView<Void>& view) {
    matrix.data = const_cast<void*>(view.data);
    matrix.dtype = view.dtype;
    const int first_axis = view.sizes.size() == sizes_.size() ? 0 : span_.first;
    tensors_.push_back({&matrix, &view.sizes, &view.strides, first_axis, !std::is_const_v<Void>});
  }

  template <class View>
  void add(Matrix& matrix, const std::optional<View>& view) {
    if (view) add(matrix, *view);
  }

  void add_statistics(Problem& problem, const void* data, DType dtype, bool written);

  /// Fills in the problem's shape and the matrices' strides. `modulation` is the shape of the scale
  /// and shift, or null.
  void arrange(Problem& problem, const Dims* modulation, WorkspaceLayout& workspace);

  std::size_t copies() const;

  /// Points the matrices at their stand-ins, and fills those that are read.
  void copy_in(const Context& context);
  void copy_out(const Context& context) const;

 private:
  static constexpr int kMostTensors = 17;

  struct Tensor {
    Matrix* matrix;
    const Dims *sizes, *strides;
    int first_axis;
    bool written;
    // For a stand-in.
    Dims dense_strides{};
    std::size_t offset = 0;
    void* original = nullptr;

    bool is_staged() const { return !dense_strides.empty(); }
    /// These take an axis of the input.
    bool varies(int axis) const;
    int64_t stride(int axis) const;
  };

  /// Row axes that act as one. `axis` is the fastest of them.
  struct Run {
    int axis;
    int64_t size;
  };

  bool has_one_column_stride(const Tensor& tensor) const;
  bool is_across(const Tensor& tensor) const;
  bool serves(const Tensor& tensor) const;
  void stage(Tensor& tensor, WorkspaceLayout& workspace) const;
  std::vector<Run> merge_row_axes() const;
  void describe(Problem& problem, const std::vector<Run>& runs) const;

  const Dims &sizes_, &strides_;
  Device device_;
  AxisRange span_;
  std::vector<Tensor> tensors_;
  Dims statistics_sizes_, statistics_strides_;
  /// The first `segment_axes_` of the rows' axes are those on which the scale and shift vary.
  AxisOrder row_axes_, column_axes_;
  std::size_t segment_axes_ = 0;
  bool across_ = false;
};

}  // namespace ridgeline::row_norm
