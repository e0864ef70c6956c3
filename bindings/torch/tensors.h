// PyTorch's tensors, allocator, stream and threads, as the core wants them.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <stdexcept>
#include <type_traits>

#include "ridgeline/context.h"
#include "ridgeline/tensor.h"

namespace ridgeline::pytorch {

using Tensor = torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

/// Makes views for one op, whose name its errors carry.
struct Viewer {
  const char* op;
  const char* dtypes = "float16, bfloat16, float32 or float64";

  ConstTensorView read(const char* name, const Tensor& tensor) const;
  TensorView write(const char* name, const Tensor& tensor) const;
  std::optional<ConstTensorView> read(const char* name, const MaybeTensor& tensor) const;
  std::optional<TensorView> write(const char* name, const MaybeTensor& tensor) const;
};

/// Its text starts "ridgeline: out of memory", by which Python knows it behind the dispatcher.
struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The current stream of a CUDA device.
void* current_stream(int device);

Tensor allocate(const Dims& sizes, DType dtype, Device device);
Tensor allocate_like(const Tensor& tensor);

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
