#include "cuda/runtime.h"

#include <nvtx3/nvToolsExt.h>

#include <map>
#include <mutex>

#include "cuda/launch.cuh"

namespace ridgeline::cuda {
namespace {

// Its attributes tell which of this build's targets the driver picked for a card.
__global__ void probe() {}

Gpu query(int device) {
  const DeviceScope scope(device);
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, device), "querying a device");
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, probe),
        concat("loading code built for ", RIDGELINE_GPU_TARGETS, " on ", card.name).c_str());
  return {.name = card.name,
          .capability = card.major * 10 + card.minor,
          .multiprocessors = card.multiProcessorCount,
          .shared_bytes = static_cast<int>(card.sharedMemPerMultiprocessor),
          .cooperative = card.cooperativeLaunch != 0,
          .chains_launches = code.ptxVersion >= 90};
}

}  // namespace

const Gpu& describe_gpu(int device) {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::scoped_lock lock(mutex);
  const auto found = known.find(device);
  return (found != known.end() ? found : known.emplace(device, query(device)).first)->second;
}

std::string describe_devices() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return "GPUs: none (no NVIDIA driver found)\n";
  }
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    return concat("GPUs: none (", cudaGetErrorString(status), ")\n");
  }
  std::string text;
  for (int device = 0; device < count; ++device) {
    try {
      const Gpu& card = describe_gpu(device);
      text += concat("cuda:", device, ": ", card.name, ", sm_", card.capability, ", ",
                     card.multiprocessors, " multiprocessors\n");
    } catch (const std::runtime_error& error) {
      text += concat("cuda:", device, ": unusable (", error.what(), ")\n");
    }
  }
  return text;
}

void push_range(const char* name) { nvtxRangePushA(name); }

void pop_range() { nvtxRangePop(); }

}  // namespace ridgeline::cuda
