#include "profiler/step_clock.h"

namespace ridgeline::profiler {
namespace {

// Work that is older than all of these is taken to overlap nothing, as on one stream.
constexpr std::size_t kBusyIntervals = 1 << 13;

std::size_t index_of(Phase phase) { return static_cast<std::size_t>(phase); }

}  // namespace

StepTimes& StepTimes::operator+=(const StepTimes& more) {
  for (std::size_t phase = 0; phase < kPhases; ++phase) {
    gpu_ns[phase] += more.gpu_ns[phase];
    idle_ns[phase] += more.idle_ns[phase];
  }
  wait_ns += more.wait_ns;
  return *this;
}

void StepClock::start() {
  const std::scoped_lock lock(mutex_);
  loop_ = std::this_thread::get_id();
  running_ = true;
  phase_ = Phase::other;
  since_ = now_ns();
}

void StepClock::stop() {
  const std::scoped_lock lock(mutex_);
  end_segment(now_ns());
  running_ = false;
}

void StepClock::end_step() {
  const std::scoped_lock lock(mutex_);
  end_segment(now_ns());
  if (!on_loop_thread()) phase_ = Phase::other;
  loop_ = std::this_thread::get_id();
  ++window_.step;
}

void StepClock::restart(Period period) {
  const std::scoped_lock lock(mutex_);
  (period == Period::all ? window_.first_kept : window_.first_steady) = window_.step;
  sums_.clear(period);
}

Window StepClock::window() {
  const std::scoped_lock lock(mutex_);
  return window_;
}

void StepClock::enter(Phase phase) {
  const std::scoped_lock lock(mutex_);
  if (!on_loop_thread()) return;
  end_segment(now_ns());
  phase_ = phase;
}

void StepClock::discount(std::int64_t since) {
  const std::scoped_lock lock(mutex_);
  if (!on_loop_thread()) return;
  end_segment(since);
  since_ = now_ns();
}

void StepClock::add_wait(std::int64_t ns, bool blocks_loop) {
  const std::scoped_lock lock(mutex_);
  if (blocks_loop || on_loop_thread()) sums_.current(window_).wait_ns += ns;
}

void StepClock::add_gpu_work(Interval work) {
  const std::scoped_lock lock(mutex_);
  std::int64_t start = work.start;
  const std::int64_t end = work.end;
  if (end > since_) end_segment(now_ns());

  // Each gap between the known intervals is new. They all merge into one.
  StepTimes added;
  std::int64_t reached = start;
  const auto reach = [&](std::int64_t time) {
    if (time <= reached) return;
    mark_busy(reached, time);
    added.gpu_ns[index_of(work.phase)] += time - std::exchange(reached, time);
  };
  auto known = busy_.upper_bound(start);
  if (known != busy_.begin() && std::prev(known)->second >= start) --known;
  for (; known != busy_.end() && known->first <= end; known = busy_.erase(known)) {
    reach(known->first);
    start = std::min(start, known->first);
    reached = std::max(reached, known->second);
  }
  reach(end);
  busy_.emplace_hint(known, start, reached);
  if (busy_.size() > kBusyIntervals) busy_.erase(busy_.begin());
  sums_.add(window_, work.step, added);
}

StepTimes StepClock::read(Period period) {
  const std::scoped_lock lock(mutex_);
  return sums_.read(window_, period);
}

void StepClock::end_segment(std::int64_t end) {
  if (!running_ || end <= since_) return;
  segments_.push({since_, end, window_.step, phase_});
  sums_.current(window_).idle_ns[index_of(phase_)] += end - std::exchange(since_, end);
}

void StepClock::mark_busy(std::int64_t start, std::int64_t end) {
  std::size_t age = segments_.first_age([&](const Interval& each) { return each.start < end; });
  for (; age < segments_.size() && segments_.at_age(age).end > start; ++age) {
    const Interval& segment = segments_.at_age(age);
    StepTimes overlap;
    overlap.idle_ns[index_of(segment.phase)] -=
        std::min(end, segment.end) - std::max(start, segment.start);
    sums_.add(window_, segment.step, overlap);
  }
}

}  // namespace ridgeline::profiler
