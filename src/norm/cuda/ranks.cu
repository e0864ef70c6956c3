#include "cuda/launch.cuh"
#include "norm/ranks.h"

namespace ridgeline::norm {
namespace {

constexpr int kChannelsPerBlock = 64;

template <class Step>
__global__ void __launch_bounds__(kChannelsPerBlock, 1)
    each_channel(const __grid_constant__ Step step, int64_t channels) {
  const int64_t channel = int64_t{blockIdx.x} * kChannelsPerBlock + threadIdx.x;
  if (channel < channels) step(channel);
}

}  // namespace

template <class Step>
void each_channel_on_gpu(const Step& step, int64_t channels, int device, void* stream) {
  const cuda::Grid grid{ceil_div(channels, kChannelsPerBlock), kChannelsPerBlock};
  cuda::Launcher(device, stream, false).launch(each_channel<Step>, grid, step, channels);
}

template void each_channel_on_gpu(const Offer<float>&, int64_t, int, void*);
template void each_channel_on_gpu(const Offer<double>&, int64_t, int, void*);
template void each_channel_on_gpu(const JoinForward<float>&, int64_t, int, void*);
template void each_channel_on_gpu(const JoinForward<double>&, int64_t, int, void*);
template void each_channel_on_gpu(const JoinBackward<float>&, int64_t, int, void*);
template void each_channel_on_gpu(const JoinBackward<double>&, int64_t, int, void*);

}  // namespace ridgeline::norm
