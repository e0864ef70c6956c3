#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/runtime.h"
#include "sparse/cuda/run.h"

namespace ridgeline::sparse {
namespace {

template <class T>
struct alignas(kGroupColumns * sizeof(T)) Four {
  T at[kGroupColumns];
};

// A block owns a token, and reads it twice: the second time from the cache.
template <class T, class Q>
__global__ void __launch_bounds__(1024) quantize_tokens(const Quantization job) {
  __shared__ float scale;
  const auto* from = job.from.at<const Four<T>>(blockIdx.x);
  const int64_t groups = job.from.columns / kGroupColumns;
  cuda::wait_for_previous_kernel();
  cuda::allow_next_kernel();

  Peak peak;
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < groups; i += blockDim.x) {
    const Four<T> values = from[i];
    for (const T value : values.at) peak = merge(peak, Peak::of(widen(value)));
  }
  peak = cuda::reduce_block(peak);
  if (threadIdx.x == 0) job.scales[blockIdx.x] = scale = peak.scale<Q>();
  __syncthreads();

#pragma unroll 4
  for (int64_t i = threadIdx.x; i < groups; i += blockDim.x) {
    const Four<T> values = from[i];
    Four<Q> results;
    for (int j = 0; j < kGroupColumns; ++j) results.at[j] = narrow<Q>(widen(values.at[j]) / scale);
    job.to.at<Four<Q>>(blockIdx.x)[i] = results;
  }
}

}  // namespace

void quantize_on_gpu(const Quantization& job, int device, void* stream) {
  const Gpu& gpu = cuda::gpu(device);
  // Few tokens cannot fill the chip, so each takes as many threads as it can.
  const int threads = job.from.count < gpu.multiprocessors ? 1024 : 256;
  cuda::Launcher launcher(device, stream, gpu.chains_launches());
  with_types(job, [&]<class T, class Q>(T, Q) {
    launcher.launch_early<quantize_tokens<T, Q>>({job.from.count, threads}, job);
  });
}

}  // namespace ridgeline::sparse
