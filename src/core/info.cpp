#include "ridgeline/info.h"

#include "core/text.h"
#include "cuda/runtime.h"

namespace ridgeline {

std::string describe_build() {
  const std::string text =
      concat("version: ", RIDGELINE_VERSION, "\nCPU instruction set: baseline\n");
  if constexpr (cuda::kBuilt) {
    return text + concat("GPU targets: ", RIDGELINE_GPU_TARGETS, "\n", cuda::describe_devices());
  }
  return text + "GPU targets: none (built without nvcc)\n";
}

}  // namespace ridgeline
