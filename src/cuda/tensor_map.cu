#include "cuda/tensor_map.h"

#include <cuda.h>

#include "cuda/launch.cuh"

namespace ridgeline::cuda {
namespace {

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap) &&
              alignof(TensorMap) >= alignof(CUtensorMap));

// Looked up, since linking the driver would keep the library from loading where there is none.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr int kSinceVersion = 12000;
  void* found = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, kSinceVersion,
                                         cudaEnableDefault),
        "looking up a driver function");
  if (found == nullptr) throw std::runtime_error("ridgeline: this driver has no tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
}

}  // namespace

TensorMap map_rows(const void* data, int64_t rows, int64_t row_bytes, int64_t pitch, int box_rows,
                   int device) {
  static const auto encoder = find_encoder();
  TensorMap map{};
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(row_bytes), static_cast<cuuint64_t>(rows)};
  const cuuint64_t pitches[] = {static_cast<cuuint64_t>(pitch)};
  const cuuint32_t box[] = {kBoxBytes, static_cast<cuuint32_t>(box_rows)}, steps[] = {1, 1};
  const auto encode = [&] {
    return encoder(reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT8, 2,
                   const_cast<void*>(data), sizes, pitches, box, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  // The driver, unlike the runtime, does not give a new thread a context by itself.
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    check(cudaSetDevice(device), "selecting a device");
    status = encode();
  }
  if (status == CUDA_SUCCESS) return map;
  throw std::runtime_error(
      concat("ridgeline: describing a matrix to the copy engine failed with error ", int{status}));
}

}  // namespace ridgeline::cuda
