#pragma once

#include <algorithm>
#include <functional>

#include "core/portable.h"
#include "ridgeline/context.h"

namespace ridgeline::cpu {

ThreadPool& or_default(ThreadPool* threads);

/// Runs `body(begin, end)` on ranges of the tasks below `count`. `cost` is the number of elements
/// that a task touches.
template <class Body>
void for_each_range(ThreadPool* threads, int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kElementsWorthAThread = 16384;
  const int64_t grain = ceil_div(kElementsWorthAThread, std::max<int64_t>(cost, 1));
  if (count <= grain) return body(0, count);
  or_default(threads).parallel_for(count, grain, std::cref(body));
}

/// The same, with `task(i)` for each.
template <class Task>
void for_each_task(ThreadPool* threads, int64_t count, int64_t cost, const Task& task) {
  for_each_range(threads, count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) task(i);
  });
}

}  // namespace ridgeline::cpu
