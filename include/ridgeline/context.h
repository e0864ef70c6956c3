#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "ridgeline/export.h"

namespace ridgeline {

/// Lends the caller's threads to CPU kernels.
class RIDGELINE_API ThreadPool {
 public:
  using Body = std::function<void(std::int64_t begin, std::int64_t end)>;

  virtual ~ThreadPool() = default;

  /// How many threads `parallel_for` would use at most. It shapes the schedule, never a result.
  virtual int size() const = 0;

  /// Calls `body` on disjoint ranges that cover [0, count), and returns when all have finished.
  /// Ranges shorter than `grain` are not worth a thread.
  virtual void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) = 0;
};

/// Where one call runs. The device is that of its tensors.
struct Context {
  /// A `cudaStream_t`; null is the default stream.
  void* stream = nullptr;
  /// Null runs CPU kernels on OpenMP's threads, or on the calling one in a build without OpenMP.
  ThreadPool* threads = nullptr;
  /// Scratch memory on the tensors' device, aligned to 16 bytes. It need not be initialised.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  /// Multiprocessors to leave to other streams, such as a collective's. If absent, the environment
  /// variable RIDGELINE_RESERVED_SMS gives the number. At least one is always used.
  std::optional<int> reserved_sms{};
};

}  // namespace ridgeline
