// Charges a backward pass to the lines and layers that built its graph.
#pragma once

#include <set>
#include <span>
#include <thread>

#include "profiler/timeline.h"

namespace ridgeline::profiler {

/// Which line and layer made which autograd node. Each thread numbers its own, and a node does not
/// say which thread that was. The caller keeps threads from using this at once.
class RIDGELINE_API Origins {
 public:
  /// This thread made the nodes [first, end) at `place`.
  void note(std::uint64_t first, std::uint64_t end, Place place);
  /// The places of nodes that this thread is about to differentiate.
  std::vector<Place> find(std::span<const std::uint64_t> nodes);
  /// Why some that it found may be wrong or missing.
  const std::set<std::string>& doubts() const { return doubts_; }

 private:
  struct Run {
    std::uint64_t first, end;
    std::thread::id thread;
    Place place;
  };
  Ring<Run, 1 << 16> runs_;
  std::set<std::string> doubts_;
};

/// Nodes run on several threads, but one at a time, so each one's time ends as the next begins.
class RIDGELINE_API BackwardPass : public Pass, public std::enable_shared_from_this<BackwardPass> {
 public:
  /// On the thread that asks for the gradients, as is `end`.
  explicit BackwardPass(Timeline& timeline);
  /// On the thread that is about to run a node from `place`.
  void reach(Timeline& timeline, Place place);
  void end(Timeline& timeline);

 private:
  void charge(Timeline& timeline);

  /// The pass whose node runs this one, as checkpointing does.
  std::weak_ptr<BackwardPass> outer_;
  Place place_;
  std::int64_t began_ = now_ns(), since_ = began_;
};

}  // namespace ridgeline::profiler
