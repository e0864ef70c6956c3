#include "sparse/cuda/run.cuh"

namespace ridgeline::sparse {

template void run_on_gpu<BFloat16>(const Product&, const Plan&, int, void*);

}  // namespace ridgeline::sparse
