#pragma once

#include "ridgeline/context.h"
#include "sparse/quantize.h"

namespace ridgeline::sparse {

inline constexpr int kCpuAlgorithms = 2;

/// Turns zero into a choice.
int cpu_algorithm(int64_t tokens, int algorithm);
int64_t cpu_scratch_bytes(const Packing& packing, int64_t tokens);

void run_on_cpu(const Product& product, int algorithm, void* scratch, ThreadPool* threads);
void quantize_on_cpu(const Quantization& job, ThreadPool* threads);

}  // namespace ridgeline::sparse
