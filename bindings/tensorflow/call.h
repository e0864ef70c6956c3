// One run of a kernel: TensorFlow's tensors, threads, stream and allocator as the core takes them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>
#include <stdexcept>
#include <utility>

#include "framework.h"
#include "ridgeline/context.h"
#include "ridgeline/tensor.h"

namespace ridgeline::tf_ops {

/// Carries one of TensorFlow's own errors out to `status_of`.
struct Failure {
  absl::Status status;
};

inline void check(absl::Status status) {
  if (!status.ok()) throw Failure{std::move(status)};
}

/// An exception that reached TensorFlow would end the process.
template <class Body>
absl::Status status_of(const Body& body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const Failure& failure) {
    return failure.status;
  } catch (const std::invalid_argument& error) {
    return absl::InvalidArgumentError(error.what());
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of host memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

class Workers final : public ThreadPool {
 public:
  explicit Workers(tf::OpKernelContext* op) : op_(op) {}

  int size() const override { return pool().NumThreads(); }

  void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) override {
    if (count <= 0) return;
    // NOLINTNEXTLINE(clang-diagnostic-deprecated-declarations): 2.19 lacks its successor
    pool().TransformRangeConcurrently(std::max(grain, (count + size() - 1) / size()), count, body);
  }

 private:
  tf::thread::ThreadPool& pool() const {
    return *op_->device()->tensorflow_cpu_worker_threads()->workers;
  }

  tf::OpKernelContext* op_;
};

class Call {
 public:
  Call(tf::OpKernelContext* op, DeviceType type) : op_(op), device_{type}, workers_(op) {
    if (type != DeviceType::cuda) return;
    // CUDA's ordinal, which differs from TensorFlow's when devices are hidden or split.
    device_.index = op->device()->tensorflow_accelerator_device_info()->gpu_id;
    stream_ = op->op_device_context()->stream()->platform_specific_handle().stream;
  }

  TensorView input(int index) const { return view(op_->input(index)); }

  TensorView output(int index, const Dims& sizes) const {
    tf::TensorShape shape;
    check(tf::TensorShape::BuildTensorShape(sizes, &shape));
    tf::Tensor* tensor = nullptr;
    check(op_->allocate_output(index, shape, &tensor));
    return view(*tensor);
  }

  /// The allocator is ordered by the stream, so the workspace may go before a GPU has finished.
  Context context(std::size_t workspace_bytes) {
    const tf::TensorShape shape{static_cast<std::int64_t>(workspace_bytes)};
    check(op_->allocate_temp(tf::DT_UINT8, shape, &workspace_));
    return {stream_, &workers_, workspace_.data(), workspace_bytes};
  }

 private:
  // The ops' definitions admit no other dtypes.
  static DType dtype_of(tf::DataType dtype) {
    if (dtype == tf::DT_HALF) return DType::float16;
    return dtype == tf::DT_BFLOAT16 ? DType::bfloat16 : DType::float32;
  }

  TensorView view(const tf::Tensor& tensor) const {
    const auto extents = tensor.shape().dim_sizes();
    const Dims sizes(extents.begin(), extents.end());
    return {tensor.data(), dtype_of(tensor.dtype()), sizes, contiguous_strides(sizes), device_};
  }

  tf::OpKernelContext* op_;
  Device device_;
  Workers workers_;
  void* stream_ = nullptr;
  tf::Tensor workspace_;
};

}  // namespace ridgeline::tf_ops
