#include "cpu/stages.h"

#include "cpu/parallel.h"

namespace ridgeline::cpu {
namespace {

// Small units go through the stages together, as far as the first-level cache holds them.
constexpr int64_t kBatchBytes = 16 << 10;
// About a core's own cache and its share of the common one.
constexpr int64_t kCoreBytes = 2 << 20;

using Stages = std::initializer_list<Stage>;

// No thread waits for another.
void run_whole_units(ThreadPool* threads, int64_t units, int64_t unit_bytes, Stages stages) {
  int64_t cost = 0;
  for (const Stage& stage : stages) cost = std::max(cost, stage.tasks * stage.cost);
  const int64_t batch = ceil_div(kBatchBytes, unit_bytes);
  for_each_range(threads, units, cost, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += batch) {
      const int64_t last = std::min(first + batch, end);
      for (const Stage& stage : stages) stage.run(first * stage.tasks, last * stage.tasks);
    }
  });
}

// All threads share a wave of units, and meet after each stage.
void run_waves(ThreadPool* threads, int64_t units, int64_t wave, Stages stages) {
  for (int64_t first = 0; first < units; first += wave) {
    for (const Stage& stage : stages) {
      const int64_t offset = first * stage.tasks;
      for_each_range(threads, std::min(wave, units - first) * stage.tasks, stage.cost,
                     [&](int64_t begin, int64_t end) { stage.run(offset + begin, offset + end); });
    }
  }
}

}  // namespace

void run_stages(ThreadPool* threads, int64_t units, int64_t unit_bytes, Stages stages) {
  unit_bytes = std::max<int64_t>(unit_bytes, 1);
  const int64_t cores = std::max(or_default(threads).size(), 1);
  const bool deals_evenly = 8 * round_up(units, cores) <= 9 * units;
  if (deals_evenly && unit_bytes <= kCoreBytes) {
    run_whole_units(threads, units, unit_bytes, stages);
  } else {
    run_waves(threads, units, ceil_div(cores * kCoreBytes / 2, unit_bytes), stages);
  }
}

}  // namespace ridgeline::cpu
