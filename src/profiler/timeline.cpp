#include "profiler/timeline.h"

#include <utility>

namespace ridgeline::profiler {

std::atomic<std::int64_t> memory_in_use = 0;

Timeline::Timeline(std::shared_ptr<StepClock> clock)
    : clock_(std::move(clock)), window_(clock_->window()) {}

void Timeline::start() {
  const std::scoped_lock lock(mutex_);
  running_ = true;
}

void Timeline::stop() {
  const std::scoped_lock lock(mutex_);
  advance();
  pop_to(0);
  scopes_.clear();
  errands_.clear();
  phase_ = Phase::other;
  running_ = false;
}

// The open lines end in the old step, and begin again in the new one.
void Timeline::end_step() {
  const std::scoped_lock lock(mutex_);
  advance();
  for (std::size_t depth = frames_.size(); depth > 0; --depth) close_line(depth - 1);
  ++window_.step;
  for (Frame& frame : frames_) {
    frame.peak_bytes = memory_in_use;
    if (!frame.has_line) continue;
    ++lines_[frame.site].open;
    lines_[frame.site].since = now_;
  }
}

void Timeline::restart(Period period) {
  const std::scoped_lock lock(mutex_);
  window_ = clock_->window();
  for (Tally& each : lines_) each.clear(period);
  for (Tally& each : layers_) each.clear(period);
}

void Timeline::enter(const void* owner, Site resumes) {
  const std::scoped_lock lock(mutex_);
  if (!running_) return;
  push(owner);
  if (resumes == kNoSite) return;
  advance();
  open_line(resumes, false);
}

void Timeline::hit(const void* owner, Site site, bool counts, bool loads_data) {
  const std::scoped_lock lock(mutex_);
  if (!running_) return;
  advance();
  if (!return_to(owner)) push(owner);
  close_line(frames_.size() - 1);
  open_line(site, loads_data);
  line_counts(site).hits += counts;
  update_phase();
}

void Timeline::leave(const void* owner) {
  const std::scoped_lock lock(mutex_);
  advance();
  if (return_to(owner)) pop_to(frames_.size() - 1);
  update_phase();
}

void Timeline::begin_layer(const void* owner, Layer layer, Entry entry) {
  const std::scoped_lock lock(mutex_);
  if (!running_) return;
  advance();
  const Scope outer = scopes_.empty() ? Scope{} : scopes_.back();
  if (layer == kNoLayer) {
    scopes_.push_back({owner, outer.layer, outer.phase, outer.stands_in});
    return;
  }
  const bool is_counted = outer.layer == layer && (outer.stands_in || entry != Entry::call);
  layer_counts(layer).hits += entry != Entry::resumption && !is_counted;
  // Checkpointing runs layers again during the backward pass.
  const bool in_backward = outer.phase == Phase::backward || errand() != nullptr;
  scopes_.push_back(
      {owner, layer, in_backward ? Phase::backward : Phase::forward, entry != Entry::call});
  update_phase();
}

void Timeline::begin_phase(const void* owner, Phase phase) {
  const std::scoped_lock lock(mutex_);
  if (!running_) return;
  scopes_.push_back({owner, top().layer, phase, false});
  update_phase();
}

Layer Timeline::end_scope(const void* owner) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(scopes_.rbegin(), scopes_.rend(), owner, &Scope::owner);
  if (found == scopes_.rend()) return kNoLayer;  // it began before the section
  advance();
  const Scope ended = *found;
  scopes_.erase(std::prev(found.base()), scopes_.end());
  update_phase();
  return ended.phase == Phase::forward && top().layer == kNoLayer ? ended.layer : kNoLayer;
}

Place Timeline::innermost() {
  const std::scoped_lock lock(mutex_);
  return top();
}

Timeline::Loading Timeline::loading() {
  const std::scoped_lock lock(mutex_);
  if (phase_ != Phase::data) return Loading::no;
  return scopes_.empty() || scopes_.back().phase != Phase::data ? Loading::by_line
                                                                : Loading::by_scope;
}

void Timeline::discount(std::int64_t since) {
  const std::scoped_lock lock(mutex_);
  discounted_ += now_ns() - std::max(since, now_ + discounted_);
}

void Timeline::work_for(const std::shared_ptr<Pass>& pass, Place place) {
  const std::scoped_lock lock(mutex_);
  if (Errand* last = errand(); last != nullptr && last->pass.lock() == pass) {
    last->place = place;
  } else {
    errands_.push_back({pass, place, frames_.size(), scopes_.size()});
  }
}

std::shared_ptr<Pass> Timeline::pass() {
  const std::scoped_lock lock(mutex_);
  const Errand* last = errand();
  return last == nullptr ? nullptr : last->pass.lock();
}

void Timeline::add_backward_time(Place place, std::int64_t ns) {
  const std::scoped_lock lock(mutex_);
  if (!running_) return;
  line_counts(place.site).backward_ns += ns;
  layer_counts(place.layer).backward_ns += ns;
}

void Timeline::launch(std::uint32_t id, bool must_report) {
  const std::scoped_lock lock(mutex_);
  if (!running_) return;
  const Phase phase = errand() != nullptr ? Phase::backward : phase_;
  launches_.push({id, payer(), phase, must_report, window_.step});
  awaited_ += must_report;
}

// The thread needs the lock for each launch, so it is taken once, and not for the clock's slower
// work.
void Timeline::add_gpu_time(std::span<const GpuRecord> records, std::vector<bool>& matched) {
  std::vector<Interval> work;
  work.reserve(records.size());
  std::unique_lock lock(mutex_);
  for (std::size_t i = 0; i < records.size(); ++i) {
    const GpuRecord& record = records[i];
    const Launch* launch = charge(record);
    if (launch == nullptr) continue;
    matched[i] = true;
    work.push_back({record.start, record.start + record.ns, launch->step, launch->phase});
  }
  lock.unlock();
  for (const Interval& each : work) clock_->add_gpu_work(each);
}

void Timeline::add_wait(std::int64_t ns) {
  const std::scoped_lock lock(mutex_);
  if (!running_) return;
  const Place place = payer().place;
  line_counts(place.site).wait_ns += ns;
  layer_counts(place.layer).wait_ns += ns;
  clock_->add_wait(ns, errand() != nullptr);
}

void Timeline::note_memory(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (!frames_.empty()) frames_.back().peak_bytes = std::max(frames_.back().peak_bytes, bytes);
  const Errand* last = errand();
  if (const auto pass = last == nullptr ? nullptr : last->pass.lock()) {
    pass->peak_bytes = std::max(pass->peak_bytes.load(), bytes);
  }
}

void Timeline::add_to(Totals& totals, Period period) {
  const std::scoped_lock lock(mutex_);
  const auto add = [&](std::vector<Counts>& sums, std::vector<Tally>& tallies) {
    sums.resize(std::max(sums.size(), tallies.size()));
    for (std::size_t i = 0; i < tallies.size(); ++i) sums[i] += tallies[i].read(window_, period);
  };
  add(totals.lines, lines_);
  add(totals.layers, layers_);
}

std::int64_t Timeline::awaited() {
  const std::scoped_lock lock(mutex_);
  return awaited_;
}

Timeline::Tally& Timeline::tally(std::vector<Tally>& tallies, std::int32_t index) {
  if (index >= std::ssize(tallies)) tallies.resize(index + 1);
  return tallies[index];
}

Place Timeline::top() const {
  return {frames_.empty() ? kNoSite : frames_.back().site,
          scopes_.empty() ? kNoLayer : scopes_.back().layer};
}

Timeline::Payer Timeline::payer() {
  const Errand* last = errand();
  if (last == nullptr) return {top(), false, false};
  const bool line = frames_.size() <= last->frames, layer = scopes_.size() <= last->scopes;
  return {{(line ? last->place : top()).site, (layer ? last->place : top()).layer}, line, layer};
}

// Null if the launch was not this thread's.
const Timeline::Launch* Timeline::charge(const GpuRecord& record) {
  const std::size_t age = launches_.first_age([&](const Launch& launch) {
    return static_cast<std::int32_t>(launch.id - record.launch) <= 0;
  });
  if (age == launches_.size() || launches_.at_age(age).id != record.launch) return nullptr;
  Launch& launch = launches_.at_age(age);
  const auto add = [&](Tally& sums, bool is_backward) {
    Counts added;
    (is_backward ? added.backward_gpu_ns : added.gpu_ns) = record.ns;
    sums.add(window_, launch.step, added);
  };
  add(tally(lines_, launch.payer.place.site), launch.payer.line_is_backward);
  add(tally(layers_, launch.payer.place.layer), launch.payer.layer_is_backward);
  awaited_ -= std::exchange(launch.awaited, false);
  return &launch;
}

// The clock is read under the lock, so that it cannot run backwards between threads.
void Timeline::advance() {
  const std::int64_t before = std::exchange(now_, now_ns() - discounted_);
  const auto [site, layer] = top();
  if (site != kNoSite) line_counts(site).self_ns += now_ - before;
  if (layer == kNoLayer) return;
  const Errand* last = errand();
  if (last != nullptr && scopes_.size() <= last->scopes) return;  // the pass charges this time
  layer_counts(layer).self_ns += now_ - before;
  // A layer that runs again is no part of the backward time of the one that needs it.
  if (last != nullptr) layer_counts(last->place.layer).backward_ns -= now_ - before;
}

void Timeline::update_phase() {
  Phase phase = scopes_.empty() ? Phase::other : scopes_.back().phase;
  if (phase == Phase::other && !frames_.empty() && frames_.back().loads_data) phase = Phase::data;
  if (std::exchange(phase_, phase) != phase) clock_->enter(phase);
}

void Timeline::push(const void* owner) {
  const bool loads_data = !frames_.empty() && frames_.back().loads_data;
  frames_.push_back({owner, top().site, false, loads_data, 0});
}

void Timeline::open_line(Site site, bool loads_data) {
  const std::size_t depth = frames_.size() - 1;
  loads_data |= depth > 0 && frames_[depth - 1].loads_data;
  frames_[depth] = {frames_[depth].owner, site, true, loads_data, memory_in_use};
  Tally& sums = tally(lines_, site);
  if (sums.open++ == 0) sums.since = now_;
}

void Timeline::close_line(std::size_t depth) {
  const Frame& frame = frames_[depth];
  if (depth > 0) {
    frames_[depth - 1].peak_bytes = std::max(frames_[depth - 1].peak_bytes, frame.peak_bytes);
  }
  if (!frame.has_line) return;
  Tally& sums = lines_[frame.site];
  Counts& counts = sums.current(window_);
  counts.peak_bytes = std::max(counts.peak_bytes, frame.peak_bytes);
  if (--sums.open == 0) counts.time_ns += now_ - sums.since;
}

void Timeline::pop_to(std::size_t depth) {
  for (; frames_.size() > depth; frames_.pop_back()) close_line(frames_.size() - 1);
}

// Frames above the owner's have ended unseen, as on a switch of fibers.
bool Timeline::return_to(const void* owner) {
  for (std::size_t depth = frames_.size(); depth > 0; --depth) {
    if (frames_[depth - 1].owner != owner) continue;
    pop_to(depth);
    return true;
  }
  return false;
}

Timeline::Errand* Timeline::errand() {
  while (!errands_.empty() && errands_.back().pass.expired()) errands_.pop_back();
  return errands_.empty() ? nullptr : &errands_.back();
}

}  // namespace ridgeline::profiler
