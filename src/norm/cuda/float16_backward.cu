#include "norm/cuda/run.cuh"

namespace ridgeline::norm {

template void run_on_gpu<Half>(const BackwardCall&, const Plan&, int, void*);

}  // namespace ridgeline::norm
