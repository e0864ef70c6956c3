#include "norm/cuda/run.cuh"

namespace ridgeline::norm {

template void run_on_gpu<BFloat16>(const ForwardCall&, const Plan&, int, void*);

}  // namespace ridgeline::norm
