// For builds without CUPTI's headers.
#include <dlfcn.h>

#include "profiler/cupti.h"

namespace ridgeline::profiler::cupti {

std::string start(const std::vector<std::string>& /*paths*/) {
  static const bool has_driver = dlopen("libcuda.so.1", RTLD_LAZY) != nullptr;
  return has_driver ? "Ridgeline was built without CUPTI's headers" : "";
}

void stop() {}

void wait_for_records() {}

}  // namespace ridgeline::profiler::cupti
