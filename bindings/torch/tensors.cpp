#include "tensors.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <sstream>
#include <stdexcept>

#include "collectives.h"

namespace ridgeline::pytorch {
namespace {

// In the order of DType.
const std::array<std::int32_t, 9>& dtype_codes() {
  static const std::array codes{
      aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float32(),
      aoti_torch_dtype_float64(), aoti_torch_dtype_int64(),    aoti_torch_dtype_uint8(),
      aoti_torch_dtype_int8(),    aoti_torch_dtype_int32(),    aoti_torch_dtype_float8_e4m3fn()};
  return codes;
}

template <class... Parts>
[[noreturn]] void refuse(const char* op, const char* name, const Parts&... parts) {
  std::ostringstream message;
  message << op << ": " << name << " must be ";
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class GetData>
auto view_of(const Viewer& viewer, const char* name, TensorRef tensor, std::optional<DType> dtype,
             GetData get_data) {
  if (!dtype) refuse(viewer.op, name, viewer.dtypes, ", got ", own(tensor).scalar_type());
  const auto device = tensor.device();
  if (!device) refuse(viewer.op, name, "on the CPU or a CUDA device");
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  auto* data = std::invoke(get_data, tensor);
  return BasicTensorView<std::remove_pointer_t<decltype(data)>>{
      data, *dtype, Dims(sizes.begin(), sizes.end()), Dims(strides.begin(), strides.end()),
      *device};
}

// The stable ABI reports only that an allocation failed.
[[noreturn]] void out_of_memory(std::size_t bytes) {
  throw OutOfMemory("ridgeline: out of memory, tried to allocate " + std::to_string(bytes) +
                    " bytes");
}

// The first touch of fresh memory costs several times what a kernel does, unless its pages are
// huge. PyTorch asks for those only if THP_MEM_ALLOC_ENABLE is 1. Here, it takes a 0 to refuse
// them.
Tensor with_huge_pages(Tensor fresh) {
  static const bool refused = [] {
    const char* setting = std::getenv("THP_MEM_ALLOC_ENABLE");
    return setting != nullptr && *setting == '0';
  }();
  if (refused || !fresh.is_cpu()) return fresh;
  constexpr std::size_t kPage = 2 << 20;
  std::size_t bytes = fresh.numel() * fresh.element_size();
  void* start = fresh.mutable_data_ptr();
  // Only pages that lie wholly within the tensor, so that no more memory is taken.
  if (bytes >= 2 * kPage && std::align(kPage, kPage, start, bytes) != nullptr) {
    madvise(start, bytes / kPage * kPage, MADV_HUGEPAGE);
  }
  return fresh;
}

using Axes = TensorRef::Axes;

Tensor allocate_strided(Axes sizes, Axes strides, std::int32_t dtype, Device device) {
  const bool cuda = device.type == DeviceType::cuda;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(), dtype,
                               cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
                               device.index, &handle) != AOTI_TORCH_SUCCESS) {
    out_of_memory(std::accumulate(sizes.begin(), sizes.end(), aoti_torch_dtype_element_size(dtype),
                                  std::multiplies<>()));
  }
  return with_huge_pages(Tensor(handle));
}

// Whether its axes, in some order, cover its memory once.
bool is_dense(TensorRef tensor) {
  const Axes sizes = tensor.sizes(), strides = tensor.strides();
  const std::int64_t elements = tensor.numel();
  std::int64_t covered = 1;
  while (covered < elements) {
    std::size_t axis = 0;
    while (axis < sizes.size() && (sizes[axis] == 1 || strides[axis] != covered)) ++axis;
    if (axis == sizes.size()) return false;
    covered *= sizes[axis];
  }
  return covered == elements;
}

class TorchThreads final : public ThreadPool {
  int size() const override { return static_cast<int>(torch::stable::get_num_threads()); }

  void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) override {
    torch::stable::parallel_for(0, count, grain, body);
  }
};

}  // namespace

std::optional<DType> TensorRef::dtype() const {
  const auto* found = std::ranges::find(dtype_codes(), dtype_code());
  if (found == dtype_codes().end()) return {};
  return static_cast<DType>(found - dtype_codes().begin());
}

std::optional<Device> TensorRef::device() const {
  static const auto cpu = aoti_torch_device_type_cpu(), cuda = aoti_torch_device_type_cuda();
  const auto type = ask(aoti_torch_get_device_type);
  if (type == cuda) return Device{DeviceType::cuda, ask(aoti_torch_get_device_index)};
  return type == cpu ? std::optional(Device{}) : std::nullopt;
}

Tensor own(TensorRef tensor) {
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor.get(), &handle));
  return Tensor(handle);
}

ConstTensorView Viewer::read(const char* name, TensorRef tensor) const {
  return view_of(*this, name, tensor, tensor.dtype(), &TensorRef::data);
}

TensorView Viewer::write(const char* name, TensorRef tensor) const {
  return view_of(*this, name, tensor, tensor.dtype(), &TensorRef::mutable_data);
}

std::optional<ConstTensorView> Viewer::read_flags(const char* name, const MaybeRef& tensor) const {
  if (!tensor) return {};
  const bool flags = tensor->dtype_code() == aoti_torch_dtype_bool();
  return view_of({op, "bool"}, name, *tensor, flags ? std::optional(DType::uint8) : std::nullopt,
                 &TensorRef::data);
}

// Only CUDA builds of PyTorch have this function, so it cannot be linked.
void* current_stream(int device) {
  using Getter = AOTITorchError (*)(std::int32_t, void**);
  static const auto getter = reinterpret_cast<Getter>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  if (getter == nullptr) throw std::runtime_error("ridgeline: this PyTorch has no CUDA streams");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return stream;
}

Tensor allocate(const Dims& sizes, DType dtype, Device device) {
  return allocate(sizes, contiguous_strides(sizes), dtype, device);
}

Tensor allocate(Axes sizes, Axes strides, DType dtype, Device device) {
  return allocate_strided(sizes, strides, dtype_codes().at(static_cast<int>(dtype)), device);
}

Tensor allocate_like(TensorRef tensor) {
  // `empty_like` gives a dense tensor's own strides too, but goes through the boxed dispatcher.
  if (const auto device = tensor.device(); device && is_dense(tensor)) {
    return allocate_strided(tensor.sizes(), tensor.strides(), tensor.dtype_code(), *device);
  }
  try {
    return with_huge_pages(torch::stable::empty_like(own(tensor)));
  } catch (const std::exception&) {
    out_of_memory(tensor.numel() * aoti_torch_dtype_element_size(tensor.dtype_code()));
  }
}

Tensor allocate_like(TensorRef tensor, DType dtype, Device device) {
  if (is_dense(tensor)) return allocate(tensor.sizes(), tensor.strides(), dtype, device);
  Tensor like = allocate_like(tensor);
  if (tensor.dtype() == dtype) return like;
  return allocate(tensor.sizes(), TensorRef(like).strides(), dtype, device);
}

DType floating_dtype(const char* op, std::int64_t code) {
  if (code < 0 || code > static_cast<int>(DType::float64)) refuse(op, "a dtype", "floating");
  return static_cast<DType>(code);
}

TensorRef required(const MaybeRef& tensor) {
  if (!tensor) throw std::invalid_argument("norm: the input and the statistics must be tensors");
  return *tensor;
}

CallScope::CallScope(Device device, std::size_t workspace_bytes) {
  static TorchThreads threads;
  context_.threads = &threads;
  if (device.type == DeviceType::cuda) {
    guard_.emplace(device.index);
    context_.stream = current_stream(device.index);
    context_.reserved_sms = reserve_for_collectives();
  }
  if (workspace_bytes > 0) {
    workspace_ = allocate({static_cast<std::int64_t>(workspace_bytes)}, DType::uint8, device);
    context_.workspace = workspace_->mutable_data_ptr();
    context_.workspace_bytes = workspace_bytes;
  }
}

}  // namespace ridgeline::pytorch
