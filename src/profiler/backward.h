// Charges a backward pass to the lines that built its graph.
#pragma once

#include <set>
#include <span>
#include <thread>

#include "profiler/timeline.h"

namespace ridgeline::profiler {

/// Which line made which autograd node. Each thread numbers its own, and a node does not say which
/// thread that was. The caller keeps threads from using this at once.
class RIDGELINE_API Origins {
 public:
  /// This thread made the nodes [first, end) at `site`.
  void note(std::uint64_t first, std::uint64_t end, Site site);
  /// The sites of nodes that this thread is about to differentiate.
  std::vector<Site> find(std::span<const std::uint64_t> nodes);
  /// Why some that it found may be wrong or missing.
  const std::set<std::string>& doubts() const { return doubts_; }

 private:
  struct Run {
    std::uint64_t first, end;
    std::thread::id thread;
    Site site;
  };
  Ring<Run, 1 << 16> runs_;
  std::set<std::string> doubts_;
};

/// Nodes run on several threads, but one at a time, so each one's time ends as the next begins.
class RIDGELINE_API BackwardPass : public std::enable_shared_from_this<BackwardPass> {
 public:
  /// On the thread that asks for the gradients, as is `end`.
  explicit BackwardPass(Timeline& timeline);
  /// On the thread that is about to run a node from `site`.
  void reach(Timeline& timeline, Site site);
  void end(Timeline& timeline);

 private:
  void charge(Timeline& timeline);

  /// The pass whose node runs this one, as checkpointing does.
  std::weak_ptr<BackwardPass> outer_;
  Site site_ = kNoSite;
  std::int64_t began_ = now_ns(), since_ = began_;
};

}  // namespace ridgeline::profiler
