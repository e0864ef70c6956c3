#include "profiler/recorder.h"

#include <pthread.h>

#include <stdexcept>

#include "core/text.h"
#include "profiler/cupti.h"
#include "profiler/layer_hooks.h"

namespace ridgeline::profiler {

std::atomic<bool> any_enabled = false;
const LayerHooks* layer_hooks = nullptr;

struct Registry {
  /// Orders starts, stops and reads. CUPTI is called under it, so its callbacks never take it.
  std::mutex control;
  std::mutex mutex;
  std::vector<Recorder*> recorders;
  /// Changes whenever the set of enabled ones does.
  std::atomic<std::uint64_t> generation = 0;

  /// Never destroyed, since threads and CUPTI may outlive `main`.
  static Registry& get() {
    static Registry* const registry = [] {
      pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                     [] { get().forget_parent(); });
      return new Registry;
    }();
    return *registry;
  }

  /// The other threads are gone, and may have left their locks held.
  void forget_parent() {
    std::construct_at(&control);
    for (Recorder* recorder : recorders) {
      recorder->enabled_ = recorder->awaits_gpu_ = false;
      recorder->timelines_.clear();
      recorder->clock_ = std::make_shared<StepClock>();
    }
    any_enabled = false;
    ++generation;
    mutex.unlock();
  }
};

Site Sites::find(std::string_view file, int line, std::string_view function) {
  const std::scoped_lock lock(mutex_);
  const Entry fresh{static_cast<Site>(entries_.size() + 1), std::string(function)};
  return entries_.try_emplace({std::string(file), line}, fresh).first->second.site;
}

std::vector<LineStats> Sites::describe(const std::vector<Counts>& totals) {
  const std::scoped_lock lock(mutex_);
  std::vector<LineStats> lines;
  for (const auto& [place, entry] : entries_) {
    if (entry.site >= std::ssize(totals) || totals[entry.site].is_empty()) continue;
    const Counts& counts = totals[entry.site];
    lines.push_back({static_cast<const LineCounts&>(counts), place.first, place.second,
                     entry.function, counts.wait_ns, counts.peak_bytes});
  }
  return lines;
}

std::span<Seat> seats() {
  // Plain, so that it can still be read by a span in another thread-local's destructor.
  thread_local struct {
    std::uint64_t generation = 0;
    std::vector<Seat>* seats = nullptr;
    bool ended = false;
  } own;
  Registry& registry = Registry::get();
  if (own.generation != registry.generation.load(std::memory_order_relaxed) && !own.ended) {
    thread_local struct Owner {
      std::vector<Seat> seats;
      ~Owner() { own = {.ended = true}; }
    } owner;
    const std::scoped_lock lock(registry.mutex);
    std::vector<Seat> fresh;
    for (Recorder* recorder : registry.recorders) {
      if (!recorder->enabled_) continue;
      const auto kept = std::ranges::find_if(owner.seats, [&](const Seat& seat) {
        return std::ranges::count(recorder->timelines_, seat.timeline) > 0;
      });
      fresh.push_back(kept != owner.seats.end()
                          ? std::move(*kept)
                          : Seat{recorder->sites_, recorder->lend_timeline()});
    }
    owner.seats = std::move(fresh);
    own = {registry.generation.load(std::memory_order_relaxed), &owner.seats};
  }
  return own.seats == nullptr ? std::span<Seat>() : *own.seats;
}

void deliver(std::span<const GpuRecord> records, std::int64_t dropped) {
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  std::vector<bool> matched(records.size());
  for (const Recorder* recorder : registry.recorders) {
    if (!recorder->awaits_gpu_) continue;
    for (const auto& timeline : recorder->timelines_) timeline->add_gpu_time(records, matched);
  }
  std::int64_t unmatched_ns = 0;
  for (std::size_t i = 0; i < records.size(); ++i) unmatched_ns += matched[i] ? 0 : records[i].ns;
  for (Recorder* recorder : registry.recorders) {
    if (!recorder->awaits_gpu_) continue;
    recorder->dropped_ += dropped;
    recorder->unmatched_ns_ += unmatched_ns;
  }
}

Recorder::Recorder() {
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  registry.recorders.push_back(this);
}

Recorder::~Recorder() {
  disable();
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  std::erase(registry.recorders, this);
}

void Recorder::enable(const std::vector<std::string>& cupti_paths) {
  Registry& registry = Registry::get();
  const std::scoped_lock control(registry.control);
  if (enabled_) return;
  if (std::string problem = cupti::start(cupti_paths); !problem.empty()) {
    gpu_problem_ = std::move(problem);
  }
  switch_to(true);
}

void Recorder::disable() {
  const std::scoped_lock control(Registry::get().control);
  if (!enabled_) return;
  switch_to(false);
  if (!any_enabled) cupti::stop();
}

void Recorder::switch_to(bool enabled) {
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  enabled_ = enabled;
  awaits_gpu_ = true;
  enabled ? clock_->start() : clock_->stop();
  for (const auto& timeline : timelines_) enabled ? timeline->start() : timeline->stop();
  any_enabled = std::ranges::any_of(registry.recorders, &Recorder::enabled_);
  ++registry.generation;
}

void Recorder::end_step() {
  const std::scoped_lock lock(Registry::get().mutex);
  clock_->end_step();
  for (const auto& timeline : timelines_) timeline->end_step();
}

void Recorder::restart(Period period) {
  const std::scoped_lock lock(Registry::get().mutex);
  clock_->restart(period);
  for (const auto& timeline : timelines_) timeline->restart(period);
  if (period == Period::all) unmatched_ns_ = 0;
}

void Recorder::discount(std::int64_t since) {
  if (Timeline* own = timeline()) own->discount(since);
  clock_->discount(since);
}

Summary Recorder::summary(Period period) {
  Registry& registry = Registry::get();
  const std::scoped_lock control(registry.control);
  if (enabled_) throw std::runtime_error("the profile is enabled: disable it before reading it");
  if (awaits_gpu_) cupti::wait_for_records();

  const std::scoped_lock lock(registry.mutex);
  awaits_gpu_ = false;
  Totals totals{std::vector<Counts>(1), std::vector<Counts>(1)};
  std::int64_t unreported = 0;
  for (const auto& timeline : timelines_) {
    timeline->add_to(totals, period);
    unreported += timeline->awaited();
  }

  const Counts& homeless = totals.lines[kNoSite];
  const std::int64_t unmatched_ns = period == Period::all ? unmatched_ns_ : 0;
  Summary stats{
      {sites_->describe(totals.lines), homeless.gpu_ns + homeless.backward_gpu_ns + unmatched_ns},
      std::move(totals.layers),
      clock_->read(period)};
  if (!gpu_problem_.empty()) stats.warnings.push_back("GPU time is missing: " + gpu_problem_);
  if (dropped_ > 0) {
    stats.warnings.push_back(concat("GPU time is too low: CUPTI dropped ", dropped_, " records"));
  }
  if (unreported > 0) {
    stats.warnings.push_back(concat("GPU time is too low: ", unreported,
                                    " launches left no record, which another profiler may have"));
  }
  return stats;
}

Timeline* Recorder::timeline() {
  for (const Seat& seat : seats()) {
    if (seat.sites == sites_) return seat.timeline.get();
  }
  return nullptr;
}

// That of a thread that has ended goes to the next, so a thread per step takes no more memory.
std::shared_ptr<Timeline> Recorder::lend_timeline() {
  auto found = std::ranges::find(timelines_, 1, &std::shared_ptr<Timeline>::use_count);
  if (found == timelines_.end())
    found = timelines_.insert(found, std::make_shared<Timeline>(clock_));
  (*found)->stop();
  (*found)->start();
  return *found;
}

}  // namespace ridgeline::profiler
