// The instruction sets that kernels are compiled for, and the choice among them.
#pragma once

#include <cstdint>
#include <type_traits>

namespace ridgeline::cpu {

/// Each includes those before it. Processors other than x86-64 have only the first.
enum class Isa : std::uint8_t { baseline, avx2, avx512 };

constexpr int vector_bytes(Isa isa) { return 16 << static_cast<int>(isa); }
inline constexpr int kWidestVectorBytes = vector_bytes(Isa::avx512);

const char* name_of(Isa isa);

/// The widest that this processor and its operating system support.
Isa widest_isa();

/// That one, or the one in RIDGELINE_CPU_ISA. Throws if the latter is unknown or unsupported.
Isa chosen_isa();

/// Calls `visit` with `isa` as a compile-time constant.
template <class Visit>
void with_isa([[maybe_unused]] Isa isa, const Visit& visit) {
#ifdef __x86_64__
  if (isa == Isa::avx512) return visit(std::integral_constant<Isa, Isa::avx512>{});
  if (isa == Isa::avx2) return visit(std::integral_constant<Isa, Isa::avx2>{});
#endif
  visit(std::integral_constant<Isa, Isa::baseline>{});
}

}  // namespace ridgeline::cpu
