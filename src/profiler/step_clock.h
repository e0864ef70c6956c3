// Divides a loop's time into phases, and finds how much of each the GPU spent idle.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <thread>

#include "profiler/counts.h"
#include "profiler/ring.h"

namespace ridgeline::profiler {

/// The host runs ahead of the GPU, so a step lasts as long as its GPU work plus the host time
/// during which the GPU had none. Without a GPU that is all of the host time.
struct StepTimes {
  /// By phase. Kernels that overlap count once.
  std::array<std::int64_t, kPhases> gpu_ns{}, idle_ns{};
  /// That the loop spent waiting for the GPU.
  std::int64_t wait_ns = 0;

  StepTimes& operator+=(const StepTimes& more);
};

/// An interval on the clock of `now_ns`, with the step and phase that it belongs to.
struct Interval {
  std::int64_t start, end, step;
  Phase phase;
};

/// It follows the loop's thread: the one that last started it or ended a step.
class RIDGELINE_API StepClock {
 public:
  void start();
  void stop();
  void end_step();
  void restart(Period period);
  Window window();

  /// Other threads' calls of these three do nothing, but autograd's thread `blocks_loop` too.
  void enter(Phase phase);
  void discount(std::int64_t since);
  void add_wait(std::int64_t ns, bool blocks_loop);

  /// In any order.
  void add_gpu_work(Interval work);

  StepTimes read(Period period);

 private:
  bool on_loop_thread() const { return loop_ == std::this_thread::get_id(); }
  void end_segment(std::int64_t end);
  void mark_busy(std::int64_t start, std::int64_t end);

  std::mutex mutex_;
  std::thread::id loop_;
  bool running_ = false;
  Window window_;
  Phase phase_ = Phase::other;
  std::int64_t since_ = 0;
  PeriodSums<StepTimes> sums_;
  /// The host's recent past. It counts as idle until GPU work is found to overlap it.
  Ring<Interval, 1 << 15> segments_;
  /// The GPU's: the ends of disjoint intervals, by their starts.
  std::map<std::int64_t, std::int64_t> busy_;
};

}  // namespace ridgeline::profiler
