// What one thread has done under one profile: its open lines, its sums and its recent launches.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "profiler/ring.h"
#include "ridgeline/profiler.h"

namespace ridgeline::profiler {

/// A source line's number within its profile.
using Site = std::int32_t;
/// Collects what has no line.
inline constexpr Site kNoSite = 0;

inline constexpr std::int64_t LineCounts::* kCounts[] = {
    &LineCounts::hits,   &LineCounts::time_ns,     &LineCounts::self_ns,
    &LineCounts::gpu_ns, &LineCounts::backward_ns, &LineCounts::backward_gpu_ns};

inline std::int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// The lock is the thread's own. Others take it only to start, stop, read, or deliver GPU time.
class RIDGELINE_API Timeline {
 public:
  /// Events outside a section are ignored. Stopping ends every open line.
  void start();
  void stop();

  /// `owner` tells frames apart: a function's code, or a span. A generator `resumes` within a line.
  void enter(const void* owner, Site resumes = kNoSite);
  /// A frame that was entered before the section joins with its first line.
  void hit(const void* owner, Site site, bool counts = true);
  void leave(const void* owner);
  /// Takes the profiler's own time, from `since` until now, out of the open lines.
  void discount(std::int64_t since);
  Site innermost();

  /// Launches go to `site`'s backward time while `pass` lives, but for those of lines entered
  /// later.
  void work_for(const std::shared_ptr<void>& pass, Site site);
  /// The pass that this thread works for, if any.
  std::shared_ptr<void> pass();
  void add_backward_time(Site site, std::int64_t ns);

  /// Ids ascend, and wrap. A kernel `must_report`, whereas an empty copy leaves no record.
  void launch(std::uint32_t id, bool must_report);
  /// Whether the launch was one of this thread's.
  bool add_gpu_time(std::uint32_t id, std::int64_t ns);

  /// `totals` has a place for every site. Returns how many launches have not reported.
  std::int64_t add_to(std::vector<LineCounts>& totals);

 private:
  struct Frame {
    const void* owner;
    Site site;  // the caller's, until the frame has a line of its own
    bool has_line;
    std::int64_t since;
  };
  struct Tally : LineCounts {
    int open = 0;  // above one in a recursion
  };
  struct Errand {
    std::weak_ptr<void> pass;
    Site site;
    std::size_t depth;
  };
  struct Launch {
    std::uint32_t id;
    Site site;
    bool backward, awaited;
  };

  Tally& tally(Site site);
  Site top() const { return frames_.empty() ? kNoSite : frames_.back().site; }
  void advance();
  void push(const void* owner);
  void open_line(Site site);
  void close_line();
  void pop_to(std::size_t depth);
  bool return_to(const void* owner);
  Errand* errand();

  std::mutex mutex_;
  bool running_ = false;
  std::int64_t now_ = 0, discounted_ = 0;
  std::vector<Frame> frames_;
  std::vector<Tally> tallies_;
  std::vector<Errand> errands_;
  /// Far more than the driver's queue and CUPTI's buffers hold.
  Ring<Launch, 1 << 15> launches_;
  std::int64_t awaited_ = 0;
};

}  // namespace ridgeline::profiler
