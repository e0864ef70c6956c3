// Why a machine cannot run the GPU code, in words that say what to do. CUDA's own would call a
// missing driver "insufficient", and an old card a missing "kernel image".
//
// A version is CUDA's number: 12040 for 12.4. A driver's is the newest that it serves, or zero.
#pragma once

#include <optional>
#include <string>

#include "core/gpu.h"
#include "core/text.h"

namespace ridgeline::cuda {

inline std::string version_name(int version) {
  return concat("CUDA ", version / 1000, ".", version % 1000 / 10);
}

/// Machine code runs on any driver of its toolkit's major version, or a later one.
inline std::optional<std::string> driver_problem(int driver, int toolkit) {
  if (driver / 1000 >= toolkit / 1000) return std::nullopt;
  const std::string found = driver == 0
                                ? "no NVIDIA driver was found"
                                : "the NVIDIA driver goes only up to " + version_name(driver);
  return concat(found, ", and this build needs one for CUDA ", toolkit / 1000,
                ": install release 580 or later",
                driver >= 12000 ? ", or build Ridgeline from source with CUDA 12.8" : "");
}

inline std::string card_name(const Gpu& gpu) {
  return concat(gpu.name, " (sm_", gpu.capability, ")");
}

inline constexpr char kBuildAgain[] =
    "build Ridgeline on this machine without CUDAARCHS, with `pip install --force-reinstall "
    "--no-deps --no-cache-dir`";

/// For a card that none of the build's `targets` fits.
inline std::string card_problem(const Gpu& gpu, const char* targets) {
  if (gpu.capability < 75)
    return card_name(gpu) + " is too old: it takes sm_75, as in a T4, or later";
  return concat("this build is for ", targets, ", and has no code for ", card_name(gpu), ": ",
                kBuildAgain);
}

/// For a card that gets only PTX, which a driver compiles only if it is as new as the toolkit.
inline std::string ptx_problem(const Gpu& gpu, int driver, int toolkit) {
  return concat("this build has only PTX for ", card_name(gpu), ", from ", version_name(toolkit),
                ", and the NVIDIA driver goes only up to ", version_name(driver),
                ": update the driver, or ", kBuildAgain);
}

inline std::optional<std::string> sparse_problem(const Gpu& gpu) {
  if (gpu.has_ampere_instructions()) return std::nullopt;
  if (gpu.capability < 80) {
    return concat(
        "sparse layers need sm_80, as in an A100 or an RTX 30, or later, and this card is ",
        card_name(gpu), ": use dense layers, or the CPU");
  }
  return concat("sparse layers need sm_80 or later, and this build runs its code for sm_",
                gpu.target, " on ", card_name(gpu), ": ", kBuildAgain);
}

}  // namespace ridgeline::cuda
