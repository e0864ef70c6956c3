#include "call.h"

#include <sstream>
#include <utility>

namespace ridgeline::jax {
namespace {

DType dtype_of(ffi::DataType type, const std::string& name) {
  switch (type) {
    case ffi::F16:
      return DType::float16;
    case ffi::BF16:
      return DType::bfloat16;
    case ffi::F32:
      return DType::float32;
    case ffi::F64:
      return DType::float64;
    case ffi::U8:
      return DType::uint8;
    default:
      throw std::invalid_argument(name + " must be float16, bfloat16, float32 or float64");
  }
}

}  // namespace

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes,
           Device device, Context context, Allocate allocate)
    : attributes_(attributes), context_(context), allocate_(std::move(allocate)) {
  std::istringstream names{std::string(attribute<std::string_view>("buffers"))};
  const auto add = [&](ffi::AnyBuffer buffer) {
    std::string name;
    names >> name;
    const Dims sizes(buffer.dimensions().begin(), buffer.dimensions().end());
    buffers_[name] = {buffer.untyped_data(), dtype_of(buffer.element_type(), name), sizes,
                      contiguous_strides(sizes), device};
  };
  for (std::size_t i = 0; i < operands.size(); ++i) add(*operands.get<ffi::AnyBuffer>(i));
  for (std::size_t i = 0; i < results.size(); ++i) add(**results.get<ffi::AnyBuffer>(i));
}

std::optional<TensorView> Call::find(std::string_view name) const {
  const auto found = buffers_.find(name);
  return found == buffers_.end() ? std::nullopt : std::optional(found->second);
}

TensorView Call::get(std::string_view name) const {
  if (auto view = find(name)) return *std::move(view);
  throw std::invalid_argument(std::string(name) + " must be given");
}

Context Call::context(std::size_t workspace_bytes) const {
  Context result = context_;
  result.workspace = workspace_bytes == 0 ? nullptr : allocate_(workspace_bytes);
  result.workspace_bytes = workspace_bytes;
  return result;
}

}  // namespace ridgeline::jax
