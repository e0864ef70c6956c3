#include "ridgeline/info.h"

#include "core/text.h"
#include "cpu/isa.h"
#include "cuda/runtime.h"

namespace ridgeline {

std::string describe_build() {
  std::string devices;
  if constexpr (cuda::kBuilt) devices = cuda::describe_devices();
  return concat("version: ", RIDGELINE_VERSION, "\nCPU instruction set: ",
                cpu::name_of(cpu::chosen_isa()), "\nGPU targets: ", RIDGELINE_GPU_TARGETS, "\n", devices);
}

}  // namespace ridgeline
