#include "profiler/backward.h"

#include <map>
#include <utility>

namespace ridgeline::profiler {

void Origins::note(std::uint64_t first, std::uint64_t end, Place place) {
  runs_.push({first, end, std::this_thread::get_id(), place});
}

std::vector<Place> Origins::find(std::span<const std::uint64_t> nodes) {
  std::vector<Place> places(nodes.size());
  std::map<std::uint64_t, Place*> wanted;
  std::vector<std::uint64_t> shared;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    if (!wanted.emplace(nodes[i], &places[i]).second) shared.push_back(nodes[i]);
  }
  for (const std::uint64_t number : shared) wanted.erase(number);
  std::set<std::thread::id> makers;
  const auto claim = [&](const Run& run) {
    auto node = wanted.lower_bound(run.first);
    for (; node != wanted.end() && node->first < run.end; node = wanted.erase(node)) {
      *node->second = run.place;
      makers.insert(run.thread);
    }
  };

  // First what this thread has made since its last pass, which an empty run marks. Then the newest.
  for (std::size_t age = 0; age < runs_.size() && !wanted.empty(); ++age) {
    const Run& run = runs_.at_age(age);
    if (run.thread != std::this_thread::get_id()) continue;
    if (run.first == run.end) break;
    claim(run);
  }
  for (std::size_t age = 0; age < runs_.size() && !wanted.empty(); ++age) claim(runs_.at_age(age));
  if (!shared.empty() || makers.size() > 1) {
    doubts_.insert("Backward time may be on the wrong lines: several threads built one graph");
  }
  if (!wanted.empty() && runs_.has_forgotten()) {
    doubts_.insert("Some backward time is on the calling line: a graph was too long or too old");
  }
  note(0, 0, {});
  return places;
}

BackwardPass::BackwardPass(Timeline& timeline)
    : outer_(std::static_pointer_cast<BackwardPass>(timeline.pass())) {}

void BackwardPass::reach(Timeline& timeline, Place place) {
  charge(timeline);
  place_ = place;
  timeline.work_for(shared_from_this(), place);
}

void BackwardPass::end(Timeline& timeline) {
  charge(timeline);
  timeline.note_memory(peak_bytes);
  if (const auto outer = outer_.lock()) outer->since_ += since_ - std::max(began_, outer->since_);
}

void BackwardPass::charge(Timeline& timeline) {
  const std::int64_t before = std::exchange(since_, now_ns());
  timeline.add_backward_time(place_, since_ - before);
}

}  // namespace ridgeline::profiler
