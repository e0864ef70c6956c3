#pragma once

#include <string>

#include "cpu/isa.h"
#include "ridgeline/context.h"
#include "sparse/quantize.h"

namespace ridgeline::sparse {

/// The algorithms, by what lies side by side in a vector.
inline constexpr int kColumnLanes = 1, kTokenLanes = 2, kCpuAlgorithms = 2;

/// The tokens that `kTokenLanes` takes at a time: four vectors.
constexpr int strip_tokens(cpu::Isa isa) { return 4 * cpu::vector_bytes(isa) / sizeof(float); }

/// Turns zero into a choice.
int cpu_algorithm(int64_t tokens, int algorithm, cpu::Isa isa);
std::string describe_cpu_plan(int algorithm, cpu::Isa isa);
int64_t cpu_scratch_bytes(const Packing& packing, int64_t tokens);

void run_on_cpu(const Product& product, int algorithm, cpu::Isa isa, void* scratch,
                ThreadPool* threads);
void quantize_on_cpu(const Quantization& job, cpu::Isa isa, ThreadPool* threads);

/// kernels.cpp defines these for each instruction set.
template <cpu::Isa kTarget>
struct CpuKernels {
  static void multiply(const Product& product, int algorithm, float* scratch, ThreadPool* threads);
  static void quantize(const Quantization& job, ThreadPool* threads);
};

}  // namespace ridgeline::sparse
