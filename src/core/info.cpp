#include "ridgeline/info.h"

#include "core/text.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace ridgeline {
namespace {

std::string describe_isa() {
  try {
    return cpu::name_of(cpu::chosen_isa());
  } catch (const std::invalid_argument& error) {
    return concat("none (", error.what(), ")");
  }
}

}  // namespace

std::string describe_build() {
  std::string devices;
  if constexpr (cuda::kBuilt) devices = cuda::describe_devices();
  return concat("version: ", RIDGELINE_VERSION, "\nCPU instruction set: ", describe_isa(),
                "\nGPU targets: ", RIDGELINE_GPU_TARGETS, "\n", devices);
}

}  // namespace ridgeline
