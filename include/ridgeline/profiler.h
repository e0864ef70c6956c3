// Host and GPU time by source line. All of it is safe from any thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <source_location>
#include <string>
#include <vector>

#include "ridgeline/export.h"

namespace ridgeline {

namespace profiler {  // not for users
class Recorder;
RIDGELINE_API extern std::atomic<bool> any_enabled;
}  // namespace profiler

struct LineCounts {
  std::int64_t hits = 0;
  /// Host time with the spans or lines inside it, recursion counted once, and without them.
  std::int64_t time_ns = 0, self_ns = 0;
  /// Of the kernels, copies and graphs that were launched while this was the innermost line.
  std::int64_t gpu_ns = 0;
  /// Of differentiating what this line computed. Only PyTorch fills these in.
  std::int64_t backward_ns = 0, backward_gpu_ns = 0;
};

struct LineStats : LineCounts {
  std::string file{};
  int line = 0;
  std::string function{};
  /// Host time spent waiting for the GPU, in a synchronisation or a copy to or from the host.
  std::int64_t wait_ns = 0;
  /// The most GPU memory in use while the line ran. Only PyTorch fills this in.
  std::int64_t peak_bytes = 0;
};

struct ProfileStats {
  /// By file, then by line.
  std::vector<LineStats> lines{};
  std::int64_t gpu_ns_without_line = 0;
  /// Why GPU time is missing or incomplete, if it is.
  std::vector<std::string> warnings{};
};

/// Adds up the spans of all threads while it is enabled. Any number of profiles may be.
class RIDGELINE_API Profile {
 public:
  Profile();
  ~Profile();
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;

  /// A second call does nothing. Neither waits for the device.
  void enable();
  void disable();

  /// These wait for the device, and throw std::runtime_error while the profile is enabled.
  ProfileStats stats() const;
  /// A table, or nothing if no span ran.
  std::string dump_string() const;

 private:
  std::shared_ptr<profiler::Recorder> recorder_;
};

/// Charges its own lifetime, and the GPU work that its thread launches meanwhile, to its line.
class RIDGELINE_API Span {
 public:
  explicit Span(std::source_location where = std::source_location::current())
      : begun_(profiler::any_enabled.load(std::memory_order_relaxed)) {
    if (begun_) begin(where);
  }
  ~Span() {
    if (begun_) end();
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;

 private:
  void begin(const std::source_location& where);
  void end();

  bool begun_;
};

}  // namespace ridgeline
