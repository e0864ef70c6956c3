// The GPU side, for host code. Defined only where `cuda::kBuilt` is true.
#pragma once

#include "ridgeline/context.h"
#include "sparse/conversion.h"
#include "sparse/plan.h"
#include "sparse/quantize.h"

namespace ridgeline::sparse {

void convert_on_gpu(const Conversion& conversion, int64_t rows, int64_t quads, int device,
                    void* stream);

/// The least `fault_index`, or `kNoFault`. Waits for the stream.
int64_t first_fault_on_gpu(const Check& check, int device, const Context& context);

void quantize_on_gpu(const Quantization& job, int device, void* stream);

template <class T>
void run_on_gpu(const Product& product, const Plan& plan, int device, void* stream);

}  // namespace ridgeline::sparse
