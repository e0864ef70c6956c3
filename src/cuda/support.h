// Why a machine cannot run the GPU code, in words that say what to do. CUDA's own would call a
// missing driver "insufficient", and an old card a missing "kernel image".
#pragma once

#include <optional>
#include <string>

#include "core/text.h"

namespace ridgeline::cuda {

/// `version` is the newest CUDA that the driver serves, 12040 for 12.4, or zero without a driver.
inline std::optional<std::string> driver_problem(int version) {
  if (version >= 13000) return std::nullopt;
  const std::string found = version == 0 ? "no NVIDIA driver was found"
                                         : concat("the NVIDIA driver goes only up to CUDA ",
                                                  version / 1000, ".", version % 1000 / 10);
  return concat(found, ": install release 580 or later, which has CUDA 13");
}

/// For a card that none of the build's `targets` fits. `capability` is 90 for 9.0.
inline std::string card_problem(const std::string& name, int capability, const char* targets) {
  const std::string card = concat(name, " (sm_", capability, ")");
  if (capability < 80) return concat(card, " is too old: it takes sm_80, as in an A100, or later");
  return concat("this build is for ", targets, ", and has no code for ", card,
                ": build it again without CUDAARCHS");
}

}  // namespace ridgeline::cuda
