// PyTorch's tensors, allocator, stream and threads, as the core wants them.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <span>
#include <stdexcept>
#include <type_traits>

#include "ridgeline/context.h"
#include "ridgeline/tensor.h"

namespace ridgeline::pytorch {

using Tensor = torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

/// A tensor that someone else keeps alive. Owning one would cost two allocations and Python's lock.
class TensorRef {
 public:
  using Axes = std::span<const std::int64_t>;

  explicit TensorRef(AtenTensorHandle handle) : handle_(handle) {}
  TensorRef(const Tensor& tensor) : handle_(tensor.get()) {}

  AtenTensorHandle get() const { return handle_; }
  Axes sizes() const { return {ask(aoti_torch_get_sizes), dim()}; }
  Axes strides() const { return {ask(aoti_torch_get_strides), dim()}; }
  std::size_t dim() const { return ask(aoti_torch_get_dim); }
  std::int64_t numel() const { return ask(aoti_torch_get_numel); }
  std::int32_t dtype_code() const { return ask(aoti_torch_get_dtype); }
  bool is_contiguous() const { return ask(aoti_torch_is_contiguous); }
  bool is_strided() const { return ask(aoti_torch_get_layout) == aoti_torch_layout_strided(); }
  const void* data() const { return ask(torch_get_const_data_ptr); }
  void* mutable_data() const { return ask(torch_get_mutable_data_ptr); }

  /// These are empty for what the core does not know.
  std::optional<DType> dtype() const;
  std::optional<Device> device() const;

 private:
  template <class Result>
  Result ask(AOTITorchError (*getter)(AtenTensorHandle, Result*)) const {
    Result result{};
    TORCH_ERROR_CODE_CHECK(getter(handle_, &result));
    return result;
  }

  AtenTensorHandle handle_;
};
using MaybeRef = std::optional<TensorRef>;

/// Makes views for one op, whose name its errors carry.
struct Viewer {
  const char* op;
  const char* dtypes = "float16, bfloat16, float32 or float64";

  ConstTensorView read(const char* name, TensorRef tensor) const;
  TensorView write(const char* name, TensorRef tensor) const;
  /// A bool tensor, as the core takes it.
  std::optional<ConstTensorView> read_flags(const char* name, const MaybeRef& tensor) const;

  template <class T>
  std::optional<ConstTensorView> read(const char* name, const std::optional<T>& tensor) const {
    return tensor ? std::optional(read(name, *tensor)) : std::nullopt;
  }
  template <class T>
  std::optional<TensorView> write(const char* name, const std::optional<T>& tensor) const {
    return tensor ? std::optional(write(name, *tensor)) : std::nullopt;
  }
};

/// Its text starts "ridgeline: out of memory", by which Python knows it behind the dispatcher.
struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Another owner of the same tensor.
Tensor own(TensorRef tensor);

/// The current stream of a CUDA device.
void* current_stream(int device);

Tensor allocate(const Dims& sizes, DType dtype, Device device);
Tensor allocate(TensorRef::Axes sizes, TensorRef::Axes strides, DType dtype, Device device);
Tensor allocate_like(TensorRef tensor);
Tensor allocate_like(TensorRef tensor, DType dtype, Device device);

/// From an op's integer argument.
DType floating_dtype(const char* op, std::int64_t code);

/// The tensor of an argument that an op's schema does not make optional.
TensorRef required(const MaybeRef& tensor);

/// The address of element `offset` of the view's memory.
template <class Void>
Void* advance(const BasicTensorView<Void>& view, std::int64_t offset) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Byte*>(view.data) + offset * element_bytes(view.dtype);
}

/// Selects a device, and holds a workspace on it, for the length of one call.
class CallScope {
 public:
  CallScope(Device device, std::size_t workspace_bytes);

  const Context& context() const { return context_; }

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  MaybeTensor workspace_;
  Context context_;
};

}  // namespace ridgeline::pytorch
