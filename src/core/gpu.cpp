#include "core/gpu.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

#include "core/text.h"

namespace ridgeline {
namespace {

int reserve_from_environment() {
  const char* setting = std::getenv("RIDGELINE_RESERVED_SMS");
  const std::string_view text = setting != nullptr ? setting : "";
  if (text.empty()) return 0;
  int count = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc{} || stop != text.end() || count < 0) {
    throw std::invalid_argument(
        concat("RIDGELINE_RESERVED_SMS must be a number of multiprocessors, got '", text, "'"));
  }
  return count;
}

}  // namespace

int free_multiprocessors(const Gpu& gpu, const Context& context) {
  const int reserved = context.reserved_sms ? *context.reserved_sms : reserve_from_environment();
  if (reserved < 0) {
    throw std::invalid_argument(concat("reserved_sms must not be negative, got ", reserved));
  }
  return std::max(gpu.multiprocessors - reserved, 1);
}

}  // namespace ridgeline
