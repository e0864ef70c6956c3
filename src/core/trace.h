#pragma once

#include <chrono>
#include <string>

namespace ridgeline {

/// Watches one call of an op for RIDGELINE_TRACE and RIDGELINE_NVTX.
class Trace {
 public:
  explicit Trace(const char* op);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// Runs `launch`. `describe` gives the shape and plan, and is called only when tracing.
  template <class Launch, class Describe>
  void run(const Launch& launch, const Describe& describe) const {
    if (!printing_) return launch();
    const auto planned = Clock::now();
    launch();
    const auto launched = Clock::now();
    print(describe(), planned - start_, launched - planned);
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Microseconds = std::chrono::duration<double, std::micro>;

  void print(const std::string& description, Microseconds before, Microseconds launch) const;

  const char* op_;
  bool printing_;
  Clock::time_point start_;
};

}  // namespace ridgeline
