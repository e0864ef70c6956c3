#include "core/trace.h"

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "cuda/runtime.h"

namespace ridgeline {
namespace {

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

bool prints() {
  static const bool on = is_set("RIDGELINE_TRACE");
  return on;
}

bool marks_ranges() {
  static const bool on = is_set("RIDGELINE_NVTX");
  return on;
}

}  // namespace

Trace::Trace(const char* op) : op_(op), printing_(prints()) {
  if (printing_) start_ = Clock::now();
  if constexpr (cuda::kBuilt) {
    if (marks_ranges()) cuda::push_range(op);
  }
}

Trace::~Trace() {
  if constexpr (cuda::kBuilt) {
    if (marks_ranges()) cuda::pop_range();
  }
}

void Trace::print(const std::string& description, Microseconds before, Microseconds launch) const {
  std::fprintf(stderr, "ridgeline: %s %s before=%.1fus launch=%.1fus\n", op_, description.c_str(),
               before.count(), launch.count());
}

}  // namespace ridgeline
