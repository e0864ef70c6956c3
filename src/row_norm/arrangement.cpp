#include "row_norm/arrangement.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "row_norm/plan.h"

namespace ridgeline::row_norm {

bool Arrangement::Tensor::varies(int axis) const {
  const int own = axis - first_axis;
  return own >= 0 && own < std::ssize(*sizes) && (*sizes)[own] > 1;
}

int64_t Arrangement::Tensor::stride(int axis) const {
  return varies(axis) ? (is_staged() ? dense_strides : *strides)[axis - first_axis] : 0;
}

void Arrangement::add_statistics(Problem& problem, const void* data, DType dtype, bool written) {
  statistics_sizes_ = sizes_;
  std::fill(statistics_sizes_.begin() + span_.first, statistics_sizes_.begin() + span_.end, 1);
  statistics_strides_ = contiguous_strides(statistics_sizes_);
  auto* next = static_cast<std::byte*>(const_cast<void*>(data));
  for (Matrix* matrix : {&problem.inverse_deviation, &problem.mean}) {
    *matrix = {next, dtype};
    tensors_.push_back({matrix, &statistics_sizes_, &statistics_strides_, 0, written});
    if (!problem.centred) break;
    next += element_count(statistics_sizes_) * element_bytes(dtype);
  }
}

bool Arrangement::has_one_column_stride(const Tensor& tensor) const {
  const auto is_gap = [&](int slower, int faster) {
    return tensor.stride(slower) != tensor.stride(faster) * sizes_[faster];
  };
  return std::ranges::adjacent_find(column_axes_, is_gap) == column_axes_.end();
}

bool Arrangement::is_across(const Tensor& tensor) const {
  return across_ && tensor.varies(row_axes_.back());
}

bool Arrangement::serves(const Tensor& tensor) const {
  if (!has_one_column_stride(tensor)) return false;
  if (is_across(tensor)) return tensor.stride(row_axes_.back()) == 1;
  if (column_axes_.empty() || !tensor.varies(column_axes_.back())) return true;
  // A parameter cut from a flat buffer costs far less to copy than the GPU would lose by it.
  const bool is_parameter = tensor.sizes->size() < sizes_.size();
  const bool must_align = is_parameter && device_.type == DeviceType::cuda;
  return tensor.stride(column_axes_.back()) == 1 &&
         (!must_align || is_aligned(tensor.matrix->data, kPackBytes));
}

void Arrangement::stage(Tensor& tensor, WorkspaceLayout& workspace) const {
  const int64_t elements = element_count(*tensor.sizes);
  AxisOrder order = row_axes_;
  auto place = order.end();
  while (is_across(tensor) && place != order.begin() &&
         strides_[place[-1]] < strides_[column_axes_.back()]) {
    --place;
  }
  order.insert(place, column_axes_.begin(), column_axes_.end());
  std::erase_if(order, [&](int axis) { return !tensor.varies(axis); });
  for (int& axis : order) axis -= tensor.first_axis;
  if (!tensor.is_staged()) {
    tensor.offset = workspace.reserve(elements * element_bytes(tensor.matrix->dtype));
  }
  tensor.dense_strides = dense_strides(*tensor.sizes, order);
}

std::vector<Arrangement::Run> Arrangement::merge_row_axes() const {
  std::vector<Run> runs;
  for (std::size_t i = row_axes_.size(); i-- > 0;) {
    const int axis = row_axes_[i];
    const auto continues = [&](const Tensor& tensor) {
      return tensor.stride(axis) == tensor.stride(runs.back().axis) * runs.back().size;
    };
    if (!runs.empty() && i + 1 != segment_axes_ && std::ranges::all_of(tensors_, continues)) {
      runs.back().size *= sizes_[axis];
    } else {
      runs.push_back({axis, sizes_[axis]});
    }
  }
  return runs;
}

void Arrangement::arrange(Problem& problem, const Dims* modulation, WorkspaceLayout& workspace) {
  for (int axis = 0; axis < std::ssize(sizes_); ++axis) {
    if (sizes_[axis] > 1) (span_.contains(axis) ? column_axes_ : row_axes_).push_back(axis);
  }
  const auto is_modulated = [&](int axis) { return modulation && (*modulation)[axis] > 1; };
  std::ranges::sort(row_axes_, {}, [&](int axis) {
    return std::tuple(!is_modulated(axis), -strides_[axis], axis);
  });
  segment_axes_ = std::ranges::count_if(row_axes_, is_modulated);
  // The CPU spares itself those kernels for float64.
  across_ = !row_axes_.empty() && !column_axes_.empty() && strides_[row_axes_.back()] == 1 &&
            strides_[column_axes_.back()] > 1 &&
            (device_.type == DeviceType::cuda || problem.input.dtype != DType::float64);

  for (Tensor& tensor : tensors_) {
    if (!serves(tensor)) stage(tensor, workspace);
  }
  std::vector<Run> runs = merge_row_axes();
  if (runs.size() > kRowAxes) {
    across_ = false;
    for (Tensor& tensor : tensors_) stage(tensor, workspace);
    runs = merge_row_axes();
  }
  runs.resize(kRowAxes, {-1, 1});
  describe(problem, runs);

  problem.rows = problem.width = 1;
  for (int axis = 0; axis < std::ssize(sizes_); ++axis) {
    (span_.contains(axis) ? problem.width : problem.rows) *= sizes_[axis];
  }
  problem.share = 1 / static_cast<double>(std::max<int64_t>(problem.width, 1));
  problem.modulated_by_row =
      segment_axes_ > 0 && segment_axes_ == row_axes_.size() && problem.rows > 0;
  for (std::size_t i = 0; i < row_axes_.size(); ++i) {
    const bool divides = i < segment_axes_ && !problem.modulated_by_row;
    (divides ? problem.segments : problem.segment_rows) *= sizes_[row_axes_[i]];
  }
  if (modulation != nullptr && element_count(*modulation) == 0) problem.segments = 0;
  problem.packed &= (across_ ? runs[0].size : problem.width) % kUnit == 0;
}

void Arrangement::describe(Problem& problem, const std::vector<Run>& runs) const {
  problem.inner = runs[0].size;
  problem.middle = runs[1].size;
  problem.across = across_;
  problem.packed = problem.input.dtype != DType::float64;
  for (const Tensor& tensor : tensors_) {
    Matrix& matrix = *tensor.matrix;
    const int bytes = element_bytes(matrix.dtype);
    for (int i = 0; i < kRowAxes; ++i) matrix.row_bytes[i] = tensor.stride(runs[i].axis) * bytes;
    matrix.even =
        (runs[1].size == 1 || matrix.row_bytes[1] == matrix.row_bytes[0] * runs[0].size) &&
        (runs[2].size == 1 || matrix.row_bytes[2] == matrix.row_bytes[1] * runs[1].size);
    matrix.column_stride = column_axes_.empty() ? 0 : tensor.stride(column_axes_.back());

    // Kernels take the others' values one at a time.
    if (across_ ? !is_across(tensor) : matrix.column_stride == 0) continue;
    if (bytes == 2 && problem.short_dtype == DType::float32) problem.short_dtype = matrix.dtype;
    problem.packed &= bytes == 4 || matrix.dtype == problem.short_dtype;
    const int64_t other_bytes = across_ ? matrix.column_stride * bytes : matrix.row_bytes[0];
    problem.packed &= (tensor.is_staged() || is_aligned(matrix.data, kPackBytes)) &&
                      (other_bytes | matrix.row_bytes[1] | matrix.row_bytes[2]) % kPackBytes == 0;
  }
}

std::size_t Arrangement::copies() const {
  return std::ranges::count_if(tensors_, &Tensor::is_staged);
}

void Arrangement::copy_in(const Context& context) {
  for (Tensor& tensor : tensors_) {
    if (!tensor.is_staged()) continue;
    Matrix& matrix = *tensor.matrix;
    tensor.original = std::exchange(matrix.data, in_workspace(context, tensor.offset));
    if (tensor.written || element_count(*tensor.sizes) == 0) continue;
    copy({tensor.original, matrix.dtype, *tensor.sizes, *tensor.strides, device_},
         {matrix.data, matrix.dtype, *tensor.sizes, tensor.dense_strides, device_}, context);
  }
}

void Arrangement::copy_out(const Context& context) const {
  for (const Tensor& tensor : tensors_) {
    if (!tensor.is_staged() || !tensor.written || element_count(*tensor.sizes) == 0) continue;
    const Matrix& matrix = *tensor.matrix;
    copy({matrix.data, matrix.dtype, *tensor.sizes, tensor.dense_strides, device_},
         {tensor.original, matrix.dtype, *tensor.sizes, *tensor.strides, device_}, context);
  }
}

}  // namespace ridgeline::row_norm
