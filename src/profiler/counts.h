// What a profile adds up, and for which steps.
#pragma once

#include <algorithm>
#include <chrono>
#include <compare>
#include <cstdint>
#include <utility>

#include "ridgeline/profiler.h"

namespace ridgeline::profiler {

inline std::int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// A source line's number within its profile, and a model's layer's.
using Site = std::int32_t;
using Layer = std::int32_t;
/// These collect what has no line, and what has no layer.
inline constexpr Site kNoSite = 0;
inline constexpr Layer kNoLayer = 0;

/// All time is charged to one line and to one layer.
struct Place {
  Site site = kNoSite;
  Layer layer = kNoLayer;

  auto operator<=>(const Place&) const = default;
};

/// The parts of a step, as in _profiler/records.py.
enum class Phase : std::uint8_t { other, data, forward, backward, optimiser };
inline constexpr std::size_t kPhases = 5;

struct Counts : LineCounts {
  std::int64_t wait_ns = 0, peak_bytes = 0;

  bool is_empty() const;
  Counts& operator+=(const Counts& more);
};

inline constexpr std::int64_t Counts::* kSummed[] = {
    &Counts::hits,        &Counts::time_ns,         &Counts::self_ns, &Counts::gpu_ns,
    &Counts::backward_ns, &Counts::backward_gpu_ns, &Counts::wait_ns};

inline bool Counts::is_empty() const {
  return std::ranges::all_of(kSummed, [this](auto count) { return this->*count == 0; });
}

inline Counts& Counts::operator+=(const Counts& more) {
  for (const auto count : kSummed) this->*count += more.*count;
  peak_bytes = std::max(peak_bytes, more.peak_bytes);
  return *this;
}

enum class Period : std::uint8_t {
  /// All but the skipped steps.
  all,
  /// The steps that have ended, without those that warmed up.
  steady
};

/// The step that is running, and the first one of each period.
struct Window {
  std::int64_t step = 0, first_kept = 0, first_steady = 0;
};

/// A sum for each period. A step is added in only once it is over, so ending one costs nothing.
template <class Sum>
class PeriodSums {
 public:
  Sum& current(const Window& window) {
    if (step_ != window.step) {
      add(window, std::exchange(step_, window.step), std::exchange(current_, {}));
    }
    return current_;
  }

  /// For GPU time, which arrives steps later.
  void add(const Window& window, std::int64_t step, const Sum& value) {
    if (step == window.step) {
      current(window) += value;
      return;
    }
    if (step >= window.first_kept) all_ += value;
    if (step >= window.first_steady) steady_ += value;
  }

  /// Once `period` has been made to start at the running step.
  void clear(Period period) { (period == Period::all ? all_ : steady_) = {}; }

  Sum read(const Window& window, Period period) {
    Sum sum = current(window);
    return period == Period::steady ? steady_ : sum += all_;
  }

 private:
  std::int64_t step_ = 0;
  Sum current_{}, all_{}, steady_{};
};

}  // namespace ridgeline::profiler
