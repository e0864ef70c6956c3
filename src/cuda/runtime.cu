#include "cuda/runtime.h"

#include <nvtx3/nvToolsExt.h>

#include <map>
#include <mutex>

#include "cuda/launch.cuh"
#include "cuda/support.h"

namespace ridgeline::cuda {
namespace {

constexpr int kWarpgroupMark = 128;

// Its attributes tell which of this build's targets the driver picked for a card.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__launch_bounds__(kWarpgroupMark)
#endif
    __global__ void probe() {
}

class Event {
 public:
  Event() { check(cudaEventCreate(&event_), "creating an event"); }
  ~Event() { cudaEventDestroy(event_); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void record(void* stream) {
    check(cudaEventRecord(event_, static_cast<cudaStream_t>(stream)), "recording an event");
  }

  double seconds_since(const Event& start) const {
    float milliseconds = 0;
    check(cudaEventSynchronize(event_), "waiting for the device");
    check(cudaEventElapsedTime(&milliseconds, start.event_, event_), "reading a time");
    return milliseconds * 1e-3;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

[[noreturn]] void refuse(const std::string& problem) {
  cudaGetLastError();
  throw std::runtime_error("ridgeline: " + problem);
}

Gpu query(int device) {
  if (const auto problem = driver_problem(driver_version(), CUDART_VERSION)) refuse(*problem);
  const DeviceScope scope(device);
  cudaDeviceProp card{};
  check(cudaGetDeviceProperties(&card, device), "querying a device");
  Gpu gpu{.name = card.name,
          .capability = card.major * 10 + card.minor,
          .multiprocessors = card.multiProcessorCount,
          .shared_bytes = static_cast<int>(card.sharedMemPerMultiprocessor),
          .cooperative = card.cooperativeLaunch != 0,
          .l2_bytes = card.l2CacheSize};
  cudaFuncAttributes code{};
  const cudaError_t status = cudaFuncGetAttributes(&code, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    refuse(card_problem(gpu, RIDGELINE_GPU_TARGETS));
  }
  if (status == cudaErrorUnsupportedPtxVersion) {
    refuse(ptx_problem(gpu, driver_version(), CUDART_VERSION));
  }
  check(status, "loading the kernels");
  gpu.target = code.ptxVersion;
  gpu.warpgroups = code.maxThreadsPerBlock == kWarpgroupMark;
  return gpu;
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
  if (const auto problem = driver_problem(driver_version(), CUDART_VERSION)) {
    return concat("GPUs: none (", *problem, ")\n");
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
                     card.multiprocessors, " multiprocessors",
                     card.has_ampere_instructions() ? "" : ", no sparse layers", "\n");
    } catch (const std::runtime_error& error) {
      text += concat("cuda:", device, ": unusable (", error.what(), ")\n");
    }
  }
  return text;
}

double time_cold(const std::function<void()>& work, void* scratch, std::size_t scratch_bytes,
                 int device, void* stream) {
  Launcher launcher(device, stream, false);
  Event start, stop;
  // This also keeps the device busy until `work` has been launched.
  launcher.fill(scratch, 0, static_cast<int64_t>(scratch_bytes));
  start.record(stream);
  work();
  stop.record(stream);
  return stop.seconds_since(start);
}

void push_range(const char* name) { nvtxRangePushA(name); }

void pop_range() { nvtxRangePop(); }

}  // namespace ridgeline::cuda
