// One profile's state, and the registry of those that are enabled.
#pragma once

#include <map>
#include <span>
#include <string_view>

#include "profiler/timeline.h"

namespace ridgeline::profiler {

/// Numbers the lines. One keeps the function that it was first seen in.
class RIDGELINE_API Sites {
 public:
  Site find(std::string_view file, int line, std::string_view function);
  /// Those with any counts, in order.
  std::vector<LineStats> describe(const std::vector<Counts>& totals);

 private:
  struct Entry {
    Site site;
    std::string function;
  };
  std::mutex mutex_;
  std::map<std::pair<std::string, int>, Entry> entries_;
};

/// A thread's place in an enabled profile.
struct Seat {
  std::shared_ptr<Sites> sites;
  std::shared_ptr<Timeline> timeline;
  /// Spares spans the lock of `sites`. A location's file name never moves.
  std::map<std::pair<const char*, int>, Site> span_sites{};
};

/// The calling thread's. It takes the registry's lock only after a profile has started or stopped.
RIDGELINE_API std::span<Seat> seats();

/// Hands finished GPU work to the profiles that saw its launch, enabled or not.
void deliver(std::span<const GpuRecord> records, std::int64_t dropped);

struct Summary : ProfileStats {
  /// By layer.
  std::vector<Counts> layers{};
  StepTimes times{};
};

class RIDGELINE_API Recorder {
 public:
  Recorder();
  ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  /// `cupti_paths` are tried after a CUPTI that is loaded already, and before the system's.
  void enable(const std::vector<std::string>& cupti_paths = {});
  void disable();
  void end_step();
  /// Drops the period's sums, but for those of the running step.
  void restart(Period period);
  Summary summary(Period period = Period::all);
  /// Takes the profiler's own time on this thread, from `since` until now, out of all sums.
  void discount(std::int64_t since);

  Sites& sites() { return *sites_; }
  /// The calling thread's, or null while disabled.
  Timeline* timeline();

 private:
  friend std::span<Seat> seats();
  friend void deliver(std::span<const GpuRecord>, std::int64_t);
  friend struct Registry;

  std::shared_ptr<Timeline> lend_timeline();
  void switch_to(bool enabled);

  const std::shared_ptr<Sites> sites_ = std::make_shared<Sites>();
  std::shared_ptr<StepClock> clock_ = std::make_shared<StepClock>();
  // The rest is under the registry's lock.
  bool enabled_ = false;
  bool awaits_gpu_ = false;  // from `enable` until it is read
  std::vector<std::shared_ptr<Timeline>> timelines_;
  std::string gpu_problem_;
  std::int64_t dropped_ = 0;
  /// GPU time whose launch no profile saw. Its step is not known either.
  std::int64_t unmatched_ns_ = 0;
};

}  // namespace ridgeline::profiler
