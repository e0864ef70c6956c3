#include "profiler/backward.h"

#include <map>
#include <utility>

namespace ridgeline::profiler {

void Origins::note(std::uint64_t first, std::uint64_t end, Site site) {
  runs_.push({first, end, std::this_thread::get_id(), site});
}

std::vector<Site> Origins::find(std::span<const std::uint64_t> nodes) {
  std::vector<Site> sites(nodes.size(), kNoSite);
  std::multimap<std::uint64_t, Site*> wanted;
  for (std::size_t i = 0; i < nodes.size(); ++i) wanted.emplace(nodes[i], &sites[i]);
  const auto claim = [&](const Run& run) {
    auto node = wanted.lower_bound(run.first);
    for (; node != wanted.end() && node->first < run.end; node = wanted.erase(node)) {
      *node->second = run.site;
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
  note(0, 0, kNoSite);
  return sites;
}

BackwardPass::BackwardPass(Timeline& timeline)
    : outer_(std::static_pointer_cast<BackwardPass>(timeline.pass())) {}

void BackwardPass::reach(Timeline& timeline, Site site) {
  charge(timeline);
  site_ = site;
  timeline.work_for(shared_from_this(), site);
}

void BackwardPass::end(Timeline& timeline) {
  charge(timeline);
  if (const auto outer = outer_.lock()) outer->since_ += since_ - std::max(began_, outer->since_);
}

void BackwardPass::charge(Timeline& timeline) {
  const std::int64_t before = std::exchange(since_, now_ns());
  timeline.add_backward_time(site_, since_ - before);
}

}  // namespace ridgeline::profiler
