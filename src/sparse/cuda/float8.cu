#include "sparse/cuda/run.cuh"

namespace ridgeline::sparse {

template void run_on_gpu<Float8>(const Product&, const Plan&, int, void*);

}  // namespace ridgeline::sparse
