#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/parallel.h"

namespace ridgeline::cpu {
namespace {

class DefaultThreads final : public ThreadPool {
#ifdef _OPENMP
  int size() const override { return omp_in_parallel() != 0 ? 1 : omp_get_max_threads(); }

  void parallel_for(int64_t count, int64_t grain, const Body& body) override {
    const int64_t ranges = std::min<int64_t>(size(), ceil_div(count, grain));
    if (ranges <= 1) return body(0, count);
    // The whole team starts even for fewer ranges, since resizing it ends and creates threads.
#pragma omp parallel for schedule(static, 1)
    for (int64_t i = 0; i < ranges; ++i) body(count * i / ranges, count * (i + 1) / ranges);
  }
#else
  int size() const override { return 1; }
  void parallel_for(int64_t count, int64_t /*grain*/, const Body& body) override { body(0, count); }
#endif
};

}  // namespace

ThreadPool& or_default(ThreadPool* threads) {
  static DefaultThreads fallback;
  return threads != nullptr ? *threads : fallback;
}

}  // namespace ridgeline::cpu
