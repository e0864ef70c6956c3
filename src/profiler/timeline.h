// What one thread has done under one profile: its open lines and layers, its sums and its launches.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "profiler/ring.h"
#include "profiler/step_clock.h"

namespace ridgeline::profiler {

/// The bytes of GPU memory that the process has in use, if its allocator tells `note_memory`.
RIDGELINE_API extern std::atomic<std::int64_t> memory_in_use;

struct GpuRecord {
  std::uint32_t launch;
  std::int64_t ns;
  /// On the clock of `now_ns`.
  std::int64_t start = 0;
};

/// What the threads of a backward pass share.
struct Pass {
  std::atomic<std::int64_t> peak_bytes = 0;
};

/// By site, and by layer.
struct Totals {
  std::vector<Counts> lines, layers;
};

/// The lock is the thread's own. Others take it only to start, stop, read, or deliver GPU time.
class RIDGELINE_API Timeline {
 public:
  explicit Timeline(std::shared_ptr<StepClock> clock);

  /// Events outside a section are ignored. Stopping ends every open line.
  void start();
  void stop();
  /// These follow the clock's functions of the same names.
  void end_step();
  void restart(Period period);

  /// `owner` tells frames apart: a function's code, or a span. A generator `resumes` within a line.
  void enter(const void* owner, Site resumes = kNoSite);
  /// A frame that was entered before the section joins with its first line.
  void hit(const void* owner, Site site, bool counts = true, bool loads_data = false);
  void leave(const void* owner);

  /// Ridgeline may run a layer in its caller's place, and then call it after all, or run it late.
  enum class Entry : std::uint8_t { call, stand_in, resumption };
  /// Scopes nest, apart from frames. `kNoLayer` stays in the current one.
  void begin_layer(const void* owner, Layer layer, Entry entry);
  void begin_phase(const void* owner, Phase phase);
  /// Returns the scope's layer, if this was a forward pass and no other is open.
  Layer end_scope(const void* owner);

  Place innermost();
  enum class Loading : std::uint8_t { no, by_line, by_scope };
  /// Whether the thread is loading data, and what says so.
  Loading loading();
  /// Takes the profiler's own time, from `since` until now, out of all that is open.
  void discount(std::int64_t since);

  /// Launches go to `place`'s backward time while `pass` lives, but for those of lines and layers
  /// entered later.
  void work_for(const std::shared_ptr<Pass>& pass, Place place);
  /// The pass that this thread works for, if any.
  std::shared_ptr<Pass> pass();
  void add_backward_time(Place place, std::int64_t ns);

  /// Ids ascend, and wrap. A kernel `must_report`, whereas an empty copy leaves no record.
  void launch(std::uint32_t id, bool must_report);
  /// Takes the records of this thread's launches, and marks them in `matched`.
  void add_gpu_time(std::span<const GpuRecord> records, std::vector<bool>& matched);
  void add_wait(std::int64_t ns);
  void note_memory(std::int64_t bytes);

  void add_to(Totals& totals, Period period);
  /// How many launches have not reported.
  std::int64_t awaited();

 private:
  struct Frame {
    const void* owner;
    Site site;  // the caller's, until the frame has a line of its own
    bool has_line, loads_data;
    std::int64_t peak_bytes;
  };
  struct Scope {
    const void* owner;
    Layer layer;
    Phase phase;
    bool stands_in;
  };
  struct Tally : PeriodSums<Counts> {
    int open = 0;  // above one in a recursion
    std::int64_t since = 0;
  };
  struct Errand {
    std::weak_ptr<Pass> pass;
    Place place;
    std::size_t frames, scopes;
  };
  /// Whom this thread's work is for.
  struct Payer {
    Place place;
    bool line_is_backward, layer_is_backward;
  };
  struct Launch {
    std::uint32_t id;
    Payer payer;
    Phase phase;
    bool awaited;
    std::int64_t step;
  };

  static Tally& tally(std::vector<Tally>& tallies, std::int32_t index);
  Counts& line_counts(Site site) { return tally(lines_, site).current(window_); }
  Counts& layer_counts(Layer layer) { return tally(layers_, layer).current(window_); }
  Place top() const;
  Payer payer();
  const Launch* charge(const GpuRecord& record);
  void advance();
  void update_phase();
  void push(const void* owner);
  void open_line(Site site, bool loads_data);
  void close_line(std::size_t depth);
  void pop_to(std::size_t depth);
  bool return_to(const void* owner);
  Errand* errand();

  const std::shared_ptr<StepClock> clock_;
  std::mutex mutex_;
  bool running_ = false;
  Window window_;
  Phase phase_ = Phase::other;
  std::int64_t now_ = 0, discounted_ = 0;
  std::vector<Frame> frames_;
  std::vector<Scope> scopes_;
  std::vector<Tally> lines_, layers_;
  std::vector<Errand> errands_;
  /// Far more than the driver's queue and CUPTI's buffers hold.
  Ring<Launch, 1 << 15> launches_;
  std::int64_t awaited_ = 0;
};

}  // namespace ridgeline::profiler
