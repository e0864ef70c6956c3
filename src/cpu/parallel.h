#pragma once

#include <algorithm>

#include "core/portable.h"
#include "ridgeline/context.h"

namespace ridgeline::cpu {

/// Runs `task(i)` for each i below `count`. `cost` is the number of elements a task touches.
template <class Task>
void for_each_task(ThreadPool* threads, int64_t count, int64_t cost, const Task& task) {
  constexpr int64_t kElementsWorthAThread = 16384;
  const int64_t grain = ceil_div(kElementsWorthAThread, std::max<int64_t>(cost, 1));
  const auto body = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) task(i);
  };
  if (threads == nullptr || count <= grain) return body(0, count);
  threads->parallel_for(count, grain, body);
}

}  // namespace ridgeline::cpu
