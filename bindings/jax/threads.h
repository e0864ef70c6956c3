#pragma once

#include <xla/ffi/api/ffi.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <memory>

#include "ridgeline/context.h"

namespace ridgeline::jax {

/// XLA's threads. The caller may be one of them, and the others may be waiting in calls like this
/// one. So it takes ranges itself, and waits only for those that another thread has begun.
class XlaThreads : public ThreadPool {
 public:
  explicit XlaThreads(xla::ffi::ThreadPool& pool) : pool_(pool) {}

  int size() const override { return std::max<int>(pool_.num_threads(), 1); }

  void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) override {
    const std::int64_t ranges = std::clamp<std::int64_t>((count + grain - 1) / grain, 1, size());
    const auto job = std::make_shared<Job>(count, ranges, &body);
    for (std::int64_t helper = 1; helper < ranges; ++helper) pool_.Schedule([job] { job->work(); });
    job->work();
    job->unfinished.wait();
  }

 private:
  // A late helper may hold it after `body` is gone, but finds no range left.
  struct Job {
    std::int64_t count, ranges;
    const Body* body;
    std::atomic<std::int64_t> next = 0;
    std::latch unfinished;

    Job(std::int64_t count, std::int64_t ranges, const Body* body)
        : count(count), ranges(ranges), body(body), unfinished(ranges) {}

    void work() {
      for (std::int64_t range = next++; range < ranges; range = next++) {
        (*body)(count* range / ranges, count * (range + 1) / ranges);
        unfinished.count_down();
      }
    }
  };

  xla::ffi::ThreadPool& pool_;
};

}  // namespace ridgeline::jax
