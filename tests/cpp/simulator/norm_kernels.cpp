#include <cuda_runtime.h>

#include "norm/cuda/each.cu"
#include "norm/cuda/float16_backward.cu"
#include "norm/cuda/float16_forward.cu"
#include "norm/cuda/float32_backward.cu"
#include "norm/cuda/float32_forward.cu"
#include "norm/cuda/float64.cu"

namespace ridgeline::norm {

// Its kernels are float16's but for the conversions, and would take half as long again to compile.
template <>
void run_on_gpu<BFloat16>(const ForwardCall&, const Plan&, int, void*) {
  throw std::runtime_error("bfloat16 norms are not simulated");
}

template <>
void run_on_gpu<BFloat16>(const BackwardCall&, const Plan&, int, void*) {
  throw std::runtime_error("bfloat16 norms are not simulated");
}

}  // namespace ridgeline::norm
