// Formatting for errors and traces.
#pragma once

#include <ostream>
#include <sstream>
#include <string>

#include "ridgeline/tensor.h"

namespace ridgeline {

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32", "float64",      "int64",
                                    "uint8",   "int8",     "int32",   "float8_e4m3fn"};
  return dtype <= DType::float8_e4m3fn ? out << kNames[static_cast<int>(dtype)]
                                       : out << "an unknown dtype";
}

inline std::ostream& operator<<(std::ostream& out, Device device) {
  return device.type == DeviceType::cpu ? out << "cpu" : out << "cuda:" << device.index;
}

inline std::ostream& operator<<(std::ostream& out, const Dims& dims) {
  out << '(';
  for (std::size_t i = 0; i < dims.size(); ++i) out << (i > 0 ? ", " : "") << dims[i];
  return out << (dims.size() == 1 ? ",)" : ")");
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

}  // namespace ridgeline
