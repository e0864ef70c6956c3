#include "profiler/timeline.h"

#include <utility>

namespace ridgeline::profiler {

void Timeline::start() {
  const std::scoped_lock lock(mutex_);
  running_ = true;
}

void Timeline::stop() {
  const std::scoped_lock lock(mutex_);
  advance();
  pop_to(0);
  errands_.clear();
  running_ = false;
}

void Timeline::enter(const void* owner, Site resumes) {
  const std::scoped_lock lock(mutex_);
  if (!running_) return;
  push(owner);
  if (resumes == kNoSite) return;
  advance();
  open_line(resumes);
}

void Timeline::hit(const void* owner, Site site, bool counts) {
  const std::scoped_lock lock(mutex_);
  if (!running_) return;
  advance();
  if (!return_to(owner)) push(owner);
  close_line();
  open_line(site);
  tally(site).hits += counts;
}

void Timeline::leave(const void* owner) {
  const std::scoped_lock lock(mutex_);
  advance();
  if (return_to(owner)) pop_to(frames_.size() - 1);
}

void Timeline::discount(std::int64_t since) {
  const std::scoped_lock lock(mutex_);
  discounted_ += now_ns() - std::max(since, now_ + discounted_);
}

Site Timeline::innermost() {
  const std::scoped_lock lock(mutex_);
  return top();
}

void Timeline::work_for(const std::shared_ptr<void>& pass, Site site) {
  const std::scoped_lock lock(mutex_);
  if (Errand* last = errand(); last != nullptr && last->pass.lock() == pass) {
    last->site = site;
  } else {
    errands_.push_back({pass, site, frames_.size()});
  }
}

std::shared_ptr<void> Timeline::pass() {
  const std::scoped_lock lock(mutex_);
  const Errand* last = errand();
  return last == nullptr ? nullptr : last->pass.lock();
}

void Timeline::add_backward_time(Site site, std::int64_t ns) {
  const std::scoped_lock lock(mutex_);
  if (running_) tally(site).backward_ns += ns;
}

void Timeline::launch(std::uint32_t id, bool must_report) {
  const std::scoped_lock lock(mutex_);
  if (!running_) return;
  const Errand* last = errand();
  const bool backward = last != nullptr && frames_.size() <= last->depth;
  launches_.push({id, backward ? last->site : top(), backward, must_report});
  awaited_ += must_report;
}

bool Timeline::add_gpu_time(std::uint32_t id, std::int64_t ns) {
  const std::scoped_lock lock(mutex_);
  std::size_t newer = 0, older = launches_.size();
  while (newer < older) {
    const std::size_t age = (newer + older) / 2;
    Launch& launch = launches_.at_age(age);
    const auto lead = static_cast<std::int32_t>(launch.id - id);
    if (lead == 0) {
      Tally& sums = tally(launch.site);
      (launch.backward ? sums.backward_gpu_ns : sums.gpu_ns) += ns;
      awaited_ -= std::exchange(launch.awaited, false);
      return true;
    }
    lead > 0 ? newer = age + 1 : older = age;
  }
  return false;
}

std::int64_t Timeline::add_to(std::vector<LineCounts>& totals) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t site = 0; site < tallies_.size(); ++site) {
    for (const auto count : kCounts) totals.at(site).*count += tallies_[site].*count;
  }
  return awaited_;
}

Timeline::Tally& Timeline::tally(Site site) {
  if (site >= std::ssize(tallies_)) tallies_.resize(site + 1);
  return tallies_[site];
}

// The clock is read under the lock, so that it cannot run backwards between threads.
void Timeline::advance() {
  const std::int64_t before = std::exchange(now_, now_ns() - discounted_);
  if (top() != kNoSite) tally(top()).self_ns += now_ - before;
}

void Timeline::push(const void* owner) { frames_.push_back({owner, top(), false, 0}); }

void Timeline::open_line(Site site) {
  frames_.back() = {frames_.back().owner, site, true, now_};
  ++tally(site).open;
}

void Timeline::close_line() {
  const Frame& frame = frames_.back();
  if (!frame.has_line) return;
  Tally& sums = tally(frame.site);
  if (--sums.open == 0) sums.time_ns += now_ - frame.since;
}

void Timeline::pop_to(std::size_t depth) {
  for (; frames_.size() > depth; frames_.pop_back()) close_line();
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
