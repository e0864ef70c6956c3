#include "cpu/isa.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "core/text.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace ridgeline::cpu {
namespace {

constexpr std::array kNames{"baseline", "avx2", "avx512"};

// The features are those that cmake/cpu.cmake lets the compiler use.
Isa detect() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Not every compiler has a name for F16C.
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2") && (features & bit_F16C) != 0) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide ? Isa::avx512 : Isa::avx2;
  }
#endif
  return Isa::baseline;
}

}  // namespace

const char* name_of(Isa isa) { return kNames.at(static_cast<int>(isa)); }

Isa widest_isa() {
  static const Isa isa = detect();
  return isa;
}

Isa chosen_isa() {
  const char* text = std::getenv("RIDGELINE_CPU_ISA");
  if (text == nullptr || *text == '\0') return widest_isa();
  const auto* name = std::ranges::find(kNames, std::string_view(text));
  if (name == kNames.end()) {
    throw std::invalid_argument(
        concat("RIDGELINE_CPU_ISA must be baseline, avx2 or avx512, got '", text, "'"));
  }
  const auto isa = static_cast<Isa>(name - kNames.begin());
  if (isa > widest_isa()) {
    throw std::invalid_argument(concat("RIDGELINE_CPU_ISA is ", text,
                                       ", but this processor goes no further than ",
                                       name_of(widest_isa())));
  }
  return isa;
}

}  // namespace ridgeline::cpu
