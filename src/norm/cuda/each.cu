#include "cuda/launch.cuh"
#include "norm/each.h"
#include "norm/ranks.h"
#include "norm/validity.h"

namespace ridgeline::norm {
namespace {

constexpr int kIndicesPerBlock = 256;

template <class Step>
__global__ void __launch_bounds__(kIndicesPerBlock, 1)
    each_index(const __grid_constant__ Step step, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kIndicesPerBlock + threadIdx.x;
  if (index < count) step(index);
}

}  // namespace

template <class Step>
void for_each_index_on_gpu(const Step& step, int64_t count, int device, void* stream) {
  const cuda::Grid grid{ceil_div(count, kIndicesPerBlock), kIndicesPerBlock};
  cuda::Launcher(device, stream, false).launch(each_index<Step>, grid, step, count);
}

template void for_each_index_on_gpu(const FillWindow&, int64_t, int, void*);
template void for_each_index_on_gpu(const Offer<float>&, int64_t, int, void*);
template void for_each_index_on_gpu(const Offer<double>&, int64_t, int, void*);
template void for_each_index_on_gpu(const JoinForward<float>&, int64_t, int, void*);
template void for_each_index_on_gpu(const JoinForward<double>&, int64_t, int, void*);
template void for_each_index_on_gpu(const JoinBackward<float>&, int64_t, int, void*);
template void for_each_index_on_gpu(const JoinBackward<double>&, int64_t, int, void*);

}  // namespace ridgeline::norm
