// The public conversions: validate, look for a bad value, then write.
#include "sparse/conversion.h"

#include <mutex>
#include <tuple>
#include <utility>

#include "core/trace.h"
#include "cpu/parallel.h"
#include "cuda/runtime.h"
#include "sparse/cuda/run.h"
#include "sparse/validate.h"

namespace ridgeline {
namespace sparse {
namespace {

template <class Void>
Matrix matrix_of(const BasicTensorView<Void>& view) {
  return {
      {const_cast<void*>(view.data), element_bytes(view.dtype)}, view.strides[0], view.strides[1]};
}

PackedLayout layout_of(const ConstSparseView& view) {
  return {static_cast<std::byte*>(const_cast<void*>(view.data)),
          Packing(view.rows, view.columns, view.dtype)};
}

template <class Job>
void for_each_quad(int64_t rows, int64_t quads, ThreadPool* threads, const Job& job) {
  cpu::for_each_task(threads, quads > 0 ? rows : 0, quads * kQuadColumns, [&](int64_t row) {
    for (int64_t quad = 0; quad < quads; ++quad) job(row, quad);
  });
}

/// One call of a conversion.
class Converter {
 public:
  Converter(const char* op, Device device, const Context& context)
      : check{op, device}, trace_(op), context_(context) {
    if (on_gpu()) cuda::gpu(device.index);
  }

  template <class Void>
  DenseLayout dense(const char* name, const BasicTensorView<Void>& view) {
    check.view(name, view);
    check.require(view.sizes.size() == 2, name, " must be a matrix, got the shape ", view.sizes);
    check_matrix(check, name, view.sizes[0], view.sizes[1], view.dtype);
    adopt(name, view.sizes, view.dtype);
    return {matrix_of(view), view.dtype};
  }

  PackedLayout packed(const ConstSparseView& view) {
    check_sparse(check, "the sparse matrix", view);
    adopt("the sparse matrix", {view.rows, view.columns}, view.dtype);
    return layout_of(view);
  }

  /// After the matrix's shape is known.
  template <class Void>
  BitmaskLayout bitmask(const BasicTensorView<Void>& values, const BasicTensorView<Void>& mask) {
    check.tensor("values", values, {shape_[0], shape_[1] / 2}, dtype_);
    check.tensor("bitmask", mask, {shape_[0], ceil_div(shape_[1], 8)}, DType::uint8);
    return {matrix_of(values), matrix_of(mask)};
  }

  Extent extent() const { return {shape_[0], shape_[1] / kGroupColumns}; }

  template <class Find>
  void refuse(const Find& find, const char* fault) const {
    check.workspace(context_, sparse_conversion_workspace(check.device));
    const int64_t index = first_fault(find);
    if (index == kNoFault) return;
    check.require(false, fault, " at row ", index / shape_[1], ", column ", index % shape_[1]);
  }

  template <class Job>
  void run(const Job& job) const {
    run(job, extent().rows, extent().quads());
  }

  template <class Layout>
  void run(const Pack<Layout>& job) const {
    const Packing& packing = job.to.packing;
    run(job, packing.bands * kBandRows, packing.blocks * packing.block_quads());
  }

  const Checker check;

 private:
  bool on_gpu() const { return check.device.type == DeviceType::cuda; }

  // The first matrix sets the shape and dtype of the others.
  void adopt(const char* name, const Dims& shape, DType dtype) {
    if (shape_.empty()) std::tie(shape_, dtype_) = std::pair(shape, dtype);
    check.require(shape == shape_ && dtype == dtype_, name, " must be ", shape_, " ", dtype_,
                  ", got ", shape, " ", dtype);
  }

  template <class Find>
  int64_t first_fault(const Find& find) const {
    if constexpr (cuda::kBuilt) {
      if (on_gpu()) return first_fault_on_gpu(find, check.device.index, context_);
    }
    std::mutex mutex;
    int64_t first = kNoFault;
    for_each_quad(extent().rows, extent().quads(), context_.threads,
                  [&](int64_t row, int64_t quad) {
                    const int64_t column = find(row, quad);
                    if (column == kNoFault) return;
                    const std::scoped_lock lock(mutex);
                    first = std::min(first, fault_index(find.extent, row, column));
                  });
    return first;
  }

  template <class Job>
  void run(const Job& job, int64_t rows, int64_t quads) const {
    const auto launch = [&] {
      if constexpr (cuda::kBuilt) {
        if (on_gpu()) return convert_on_gpu(job, rows, quads, check.device.index, context_.stream);
      }
      for_each_quad(rows, quads, context_.threads, job);
    };
    trace_.run(launch, [&] { return concat(shape_, " ", dtype_, " ", check.device); });
  }

  Trace trace_;
  const Context& context_;
  Dims shape_;
  DType dtype_{};
};

}  // namespace
}  // namespace sparse

std::size_t sparse_packed_bytes(std::int64_t rows, std::int64_t columns, DType dtype) {
  sparse::check_matrix({"sparse_packed_bytes", {}}, "the matrix", rows, columns, dtype);
  return sparse::Packing(rows, columns, dtype).bytes();
}

int sparse_packing_version() { return sparse::kPackingVersion; }

std::size_t sparse_conversion_workspace(Device device) {
  return device.type == DeviceType::cuda ? sizeof(std::int64_t) : 0;
}

void sparse_prune(const ConstTensorView& dense, const TensorView& pruned, const Context& context) {
  sparse::Converter call("sparse_prune", dense.device, context);
  const auto from = call.dense("weight", dense), to = call.dense("the result", pruned);
  call.refuse(sparse::FindNan{call.extent(), from}, "weight has a NaN");
  call.run(sparse::Prune{call.extent(), from, to});
}

void sparse_compress(const ConstTensorView& dense, const SparseView& sparse,
                     const Context& context) {
  sparse::Converter call("sparse_compress", dense.device, context);
  const auto from = call.dense("weight", dense);
  const auto to = call.packed(sparse);
  call.refuse(
      sparse::FindCrowdedGroup{call.extent(), from},
      "weight must be pruned to 2:4, but has more than two non-zeros in the four that start");
  call.run(sparse::Pack<sparse::DenseLayout>{call.extent(), from, to});
}

void sparse_from_bitmask(const ConstTensorView& values, const ConstTensorView& bitmask,
                         const SparseView& sparse, const Context& context) {
  sparse::Converter call("sparse_from_bitmask", sparse.device, context);
  const auto to = call.packed(sparse);
  const auto from = call.bitmask(values, bitmask);
  call.refuse(sparse::FindBadMask{call.extent(), from},
              "bitmask must set two bits in each four, but does not in the four that start");
  call.run(sparse::Pack<sparse::BitmaskLayout>{call.extent(), from, to});
}

void sparse_to_bitmask(const ConstSparseView& sparse, const TensorView& values,
                       const TensorView& bitmask, const Context& context) {
  sparse::Converter call("sparse_to_bitmask", sparse.device, context);
  const auto from = call.packed(sparse);
  const auto to = call.bitmask(values, bitmask);
  call.run(sparse::Unpack<sparse::BitmaskLayout>{call.extent(), from, to});
}

void sparse_to_dense(const ConstSparseView& sparse, const TensorView& dense,
                     const Context& context) {
  sparse::Converter call("sparse_to_dense", sparse.device, context);
  const auto from = call.packed(sparse);
  const auto to = call.dense("the result", dense);
  call.run(sparse::Unpack<sparse::DenseLayout>{call.extent(), from, to});
}

}  // namespace ridgeline
