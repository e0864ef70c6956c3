// What Python registers with XLA, and the two facts that it asks for through ctypes.
#include <memory>
#include <new>

#include "ops.h"
#include "threads.h"

namespace ridgeline::jax {
namespace {

using Op = void (*)(const Call&);

template <class Work>
ffi::Error as_error(const Work& work) {
  try {
    work();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "ridgeline: no memory is left for the workspace"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

auto any_buffers() { return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(); }

template <Op op>
XLA_FFI_Error* on_cpu(XLA_FFI_CallFrame* frame) {
  static const auto handler = any_buffers().Ctx<ffi::ThreadPool>().To(
      [](ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes,
         ffi::ThreadPool pool) {
        XlaThreads threads(pool);
        std::unique_ptr<std::byte[]> workspace;  // XLA's scratch allocator serves only GPUs
        const auto allocate = [&](std::size_t bytes) {
          workspace = std::make_unique_for_overwrite<std::byte[]>(bytes);
          return workspace.get();
        };
        return as_error(
            [&] { op({operands, results, attributes, {}, {.threads = &threads}, allocate}); });
      });
  return handler->Call(frame);
}

template <Op op>
XLA_FFI_Error* on_cuda(XLA_FFI_CallFrame* frame) {
  static const auto handler =
      any_buffers()
          .Ctx<ffi::DeviceOrdinal>()
          .Ctx<ffi::PlatformStream<void*>>()
          .Ctx<ffi::ScratchAllocator>()
          .To([](ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes, int index, void* stream,
                 ffi::ScratchAllocator scratch) {
            const auto allocate = [&](std::size_t bytes) {
              if (const auto memory = scratch.Allocate(bytes, 16)) return *memory;
              throw std::bad_alloc();
            };
            const Device device{DeviceType::cuda, index};
            return as_error(
                [&] { op({operands, results, attributes, device, {.stream = stream}, allocate}); });
          });
  return handler->Call(frame);
}

template <Op op>
XLA_FFI_Handler* handler_for(bool cuda) {
  return cuda ? on_cuda<op> : on_cpu<op>;
}

}  // namespace

extern "C" RIDGELINE_API XLA_FFI_Handler* ridgeline_jax_handler(const char* name, bool cuda) {
  const std::string_view op = name;
  if (op == "norm") return handler_for<norm>(cuda);
  if (op == "norm_grad") return handler_for<norm_grad>(cuda);
  if (op == "weight_norm") return handler_for<weight_norm>(cuda);
  if (op == "weight_norm_grad") return handler_for<weight_norm_grad>(cuda);
  return nullptr;
}

/// The jaxlib whose headers this was built with.
extern "C" RIDGELINE_API const char* ridgeline_jax_version() { return RIDGELINE_JAXLIB_VERSION; }

/// The length of the mask for a norm with a residual, or -1 if it needs none.
extern "C" RIDGELINE_API std::int64_t ridgeline_jax_mask_bytes(std::int64_t elements,
                                                               int bytes_each,
                                                               const char* activation) {
  const DType narrow = bytes_each == 2 ? DType::float16 : DType::float32;
  alignas(8) static const char unread = 0;
  const ConstTensorView input{
      &unread, bytes_each == 8 ? DType::float64 : narrow, {1, 1, elements}, {0, 0, 1}};
  const NormOptions options{.kind = NormKind::group, .activation = activation_named(activation)};
  return norm_saved_state(input, true, options).mask_bytes.value_or(-1);
}

}  // namespace ridgeline::jax
