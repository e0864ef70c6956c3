// What the Python package asks of the core without a framework. It is loaded with ctypes.
#include "ridgeline/info.h"

extern "C" RIDGELINE_API const char* ridgeline_describe_build() {
  static const std::string text = ridgeline::describe_build();
  return text.c_str();
}
