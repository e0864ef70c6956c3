#include "sparse/cpu/run.h"

#include "core/text.h"

namespace ridgeline::sparse {

int cpu_algorithm(int64_t tokens, int algorithm, cpu::Isa isa) {
  if (algorithm != 0) return algorithm;
  // The time of one token with columns in lanes, in tokens of a full strip. Measured on Zen 5.
  constexpr double kCosts[] = {5, 2.4, 1.8};
  const double cost = kCosts[static_cast<int>(isa)];
  return tokens * cost < round_up(tokens, strip_tokens(isa)) ? kColumnLanes : kTokenLanes;
}

std::string describe_cpu_plan(int algorithm, cpu::Isa isa) {
  return concat(algorithm == kColumnLanes ? "column_lanes " : "token_lanes ", cpu::name_of(isa),
                " alg_id=", algorithm);
}

int64_t cpu_scratch_bytes(const Packing& packing, int64_t tokens) {
  const int64_t columns = packing.blocks * packing.block.columns();
  return round_up(tokens, strip_tokens(cpu::Isa::avx512)) * columns * sizeof(float) +
         cpu::kWidestVectorBytes;
}

void run_on_cpu(const Product& product, int algorithm, cpu::Isa isa, void* scratch,
                ThreadPool* threads) {
  // A vector that straddles two cache lines takes two loads.
  const auto gap = -reinterpret_cast<std::uintptr_t>(scratch) % cpu::kWidestVectorBytes;
  auto* aligned = reinterpret_cast<float*>(static_cast<std::byte*>(scratch) + gap);
  cpu::with_isa(isa, [&](auto target) {
    CpuKernels<target()>::multiply(product, algorithm, aligned, threads);
  });
}

void quantize_on_cpu(const Quantization& job, cpu::Isa isa, ThreadPool* threads) {
  cpu::with_isa(isa, [&](auto target) { CpuKernels<target()>::quantize(job, threads); });
}

}  // namespace ridgeline::sparse
