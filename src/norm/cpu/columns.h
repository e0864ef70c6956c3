// Reduce and apply where neighbouring values belong to different cells. A task is a strip of
// columns over a share of the rows. Narrow slabs are folded: several repeats make one row.
#pragma once

#include <bit>

#include "cpu/parallel.h"
#include "norm/cpu/strip.h"

namespace ridgeline::norm {

struct CpuColumnSplit {
  static constexpr int64_t kShareRows = 256;
  static constexpr int64_t kLeastWidth = 64;
  int64_t fold, width, strips, shares;

  explicit CpuColumnSplit(const Problem& problem)
      : fold(std::min<int64_t>(ceil_div(kLeastWidth, problem.width), problem.repeats)),
        width(fold * problem.width),
        strips(ceil_div(width, kStrip)),
        shares(ceil_div(problem.repeats, fold * kShareRows)) {}

  int64_t parts(const Problem& problem) const { return shares * fold * problem.run; }
};

template <class T, class Pass>
struct CpuColumns {
  using A = Wide<T>;
  using Total = typename Pass::Total;
  const Pass& pass;
  ThreadPool* threads;
  CpuColumnSplit split{pass.problem};

  void reduce() const {
    for_each_task([&](const Task& task) {
      OwnLanes<A> lanes;
      for (int i = 0; i < task.columns; ++i) {
        lanes.set(i, pass.prior(cell(task, i)));
        if (!Pass::kBackward && task.begin + i < task.end) {
          lanes.centre[i] = widen(static_cast<const T*>(pass.input)[task.begin + i]);
        }
      }
      Buffer<A> sums{};
      Buffer<A> products{};
      unsigned rows = 0;
      for_each_strip(task, [&](Strip<T> strip) {
        Buffer<A> first;
        Buffer<A> second;
        strip.terms(pass, lanes, first, second);
        for (int i = 0; i < strip.size; ++i) {
          sums[i] += first[i];
          products[i] += first[i] * second[i];
        }
        if (!Pass::kBackward && std::has_single_bit(++rows)) {
          for (int i = 0; i < strip.size; ++i) {
            recentre(static_cast<A>(rows), lanes.centre[i], sums[i], products[i]);
          }
        }
      });
      for (int i = 0; i < task.columns; ++i) {
        const auto count = static_cast<A>(ceil_div(task.end - task.begin - i, split.width));
        partial(task, i) = Total::from_sums(count, lanes.centre[i], sums[i], products[i]);
      }
    });
  }

  void apply() const {
    for_each_task([&](const Task& task) {
      OwnLanes<A> lanes;
      for (int i = 0; i < task.columns; ++i) {
        const Cell own = cell(task, i);
        lanes.set(i, pass.coefficients(pass.published(own), own));
      }
      for_each_strip(task, [&](Strip<T> strip) { strip.apply(pass, lanes); });
    });
  }

 private:
  struct Task {
    int64_t slab, share, first_column;
    int columns;
    int64_t begin, end;
  };

  template <class Run>
  void for_each_task(const Run& run) const {
    const Problem& problem = pass.problem;
    const int64_t share_size = std::min(split.kShareRows * split.width, problem.slab_size());
    const int64_t tasks = problem.slabs * split.shares * split.strips;
    cpu::for_each_task(threads, tasks, share_size / split.strips, [&](int64_t index) {
      const int64_t column = index % split.strips * kStrip;
      const int64_t share = index / split.strips % split.shares;
      const int64_t slab = index / split.strips / split.shares;
      const int64_t top = slab * problem.slab_size() + share * share_size;
      run(Task{slab, share, column,
               static_cast<int>(std::min<int64_t>(kStrip, split.width - column)), top + column,
               std::min(top + share_size, (slab + 1) * problem.slab_size())});
    });
  }

  template <class Visit>
  void for_each_strip(const Task& task, const Visit& visit) const {
    for (int64_t at = task.begin; at < task.end; at += split.width) {
      visit(Strip<T>{at, static_cast<int>(std::min<int64_t>(task.columns, task.end - at))});
    }
  }

  Cell cell(const Task& task, int i) const {
    return pass.problem.cell_of_column(task.slab, (task.first_column + i) % pass.problem.width);
  }

  Total& partial(const Task& task, int i) const {
    const Problem& problem = pass.problem;
    const int64_t column = task.first_column + i;
    const int64_t part =
        (task.share * split.fold + column / problem.width) * problem.run + column % problem.run;
    return static_cast<Total*>(pass.partials)[problem.index_of(cell(task, i)) * pass.parts + part];
  }
};

}  // namespace ridgeline::norm
