// Schedules several passes over the same data, so that later ones find it in a cache.
#pragma once

#include <initializer_list>

#include "core/portable.h"
#include "ridgeline/context.h"

namespace ridgeline::cpu {

/// Its tasks are numbered through all units, and are independent of each other.
struct Stage {
  int64_t tasks;  // per unit; zero skips the stage
  int64_t cost;   // the elements that a task touches
  ThreadPool::Body run;
};

/// Takes each of the independent `units` through `stages` in order.
void run_stages(ThreadPool* threads, int64_t units, int64_t unit_bytes,
                std::initializer_list<Stage> stages);

}  // namespace ridgeline::cpu
