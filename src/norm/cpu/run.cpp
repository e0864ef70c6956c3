#include "norm/cpu/run.h"

#include "norm/cpu/columns.h"
#include "norm/cpu/rows.h"

namespace ridgeline::norm {
namespace {

bool reads_columns(const Problem& problem) {
  return problem.size() > 0 && (problem.run == 1 || (problem.run < 64 && problem.repeats >= 8));
}

// Partial results cost about this many elements' work to merge.
constexpr int64_t kMergeCost = 16;

template <class Pass>
void merge_statistics(const Pass& pass, ThreadPool* threads) {
  const int64_t cost = pass.problem.group_size * pass.parts * kMergeCost;
  cpu::for_each_task(threads, pass.problem.statistics(), cost, [&](int64_t statistic) {
    const StatisticParts parts(pass, statistic);
    pass.publish(pass.conclude(merge_pairwise(0, parts.count(), parts), parts.first), parts.first);
  });
}

template <class Pass>
void finish(const Pass& pass, ThreadPool* threads) {
  const int64_t cost = pass.finish_terms(0) * kMergeCost;
  cpu::for_each_task(threads, pass.finish_jobs(), cost, [&](int64_t job) {
    pass.finish(job, merge_pairwise(0, pass.finish_terms(job),
                                    [&](int64_t term) { return pass.finish_term(job, term); }));
  });
}

template <class AnyCall>
void run(const AnyCall& call, Stages stages, ThreadPool* threads) {
  with_floating(call.problem.dtype, [&]<class T>(T) {
    using Pass = PassFor<T, AnyCall>;
    const Pass pass{call};
    const auto run_stages = [&](const auto& traversal) {
      if (stages.reduce) traversal.reduce();
      if (stages.merge) merge_statistics(pass, threads);
      if (stages.apply) traversal.apply();
    };
    if (reads_columns(call.problem)) {
      run_stages(CpuColumns<T, Pass>{pass, threads});
    } else {
      run_stages(CpuRows<T, Pass>{pass, threads});
    }
    finish(pass, threads);
  });
}

}  // namespace

int64_t cpu_parts(const Problem& problem) {
  return reads_columns(problem) ? CpuColumnSplit(problem).parts(problem)
                                : cpu_row_split(problem).parts(problem);
}

const char* cpu_strategy(const Problem& problem) {
  return reads_columns(problem) ? "columns" : "rows";
}

void run_on_cpu(const ForwardCall& call, Stages stages, ThreadPool* threads) {
  if (call.mask != nullptr) {
    std::fill_n(call.mask, mask_bytes(call.problem.size(), call.problem.dtype), 0);
  }
  run(call, stages, threads);
}

void run_on_cpu(const BackwardCall& call, Stages stages, ThreadPool* threads) {
  run(call, stages, threads);
}

}  // namespace ridgeline::norm
