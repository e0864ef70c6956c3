#include "norm/cpu/plan.h"

#include <numeric>

#include "core/text.h"

namespace ridgeline::norm {
namespace {

constexpr int64_t kWidestLanes = cpu::kWidestVectorBytes / sizeof(float);

CpuRowSplit split_rows(const Problem& problem) {
  const int64_t stack = ceil_div(CpuRowSplit::kPiece, std::max<int64_t>(problem.run, 1));
  const int64_t segments = ceil_div(problem.run, CpuRowSplit::kPiece);
  return {stack, segments, ceil_div(problem.repeats, stack) * segments};
}

// Narrow rows are joined until they are whole vectors, and long enough to pay for their loop.
int64_t fold_for(const Problem& problem) {
  constexpr int64_t kLeastWidth = 128;
  constexpr int64_t kLeastRows = 64;  // since each column has its own partial result
  if (problem.width >= kLeastWidth) return 1;
  const int64_t whole = kWidestLanes / std::gcd(int64_t{problem.width}, kWidestLanes);
  const int64_t wanted = round_up(ceil_div(kLeastWidth, problem.width), whole);
  return std::clamp<int64_t>(problem.repeats / kLeastRows, 1, wanted);
}

CpuColumnSplit split_columns(const Problem& problem, bool masked) {
  CpuColumnSplit split{.fold = masked ? 1 : fold_for(problem)};
  split.width = split.fold * problem.width;
  const int64_t even = ceil_div(split.width, ceil_div(split.width, split.kStrip));
  split.strip = static_cast<int>(round_up(even, kWidestLanes));
  split.strips = ceil_div(split.width, split.strip);
  split.shares = ceil_div(problem.repeats, split.fold * split.kShareRows);
  if (split.fold * problem.run * problem.group_size > 1) split.unit_panels = split.strips;
  if (problem.channel_major && problem.slabs > 1) split.unit_panels *= problem.group_size;
  return split;
}

}  // namespace

CpuPlan make_cpu_plan(const Problem& problem, Stages stages) {
  CpuPlan plan{.isa = cpu::chosen_isa()};
  static_assert(kWidestLanes <= Validity::kSpacing);
  plan.reads_columns =
      problem.size() > 0 &&
      (stages.mask_block % problem.width == 0 || stages.mask_block % kWidestLanes == 0) &&
      (problem.run == 1 || (problem.run < kWidestLanes && problem.repeats >= 8));
  if (!plan.reads_columns) {
    plan.rows = split_rows(problem);
    plan.parts = plan.rows.pieces;
    return plan;
  }
  const CpuColumnSplit& split = plan.columns = split_columns(problem, stages.mask_block != 0);
  plan.parts = split.fold * problem.run;
  // Each task leaves a partial result for each column.
  plan.scratch_bytes = problem.slabs * split.strips * split.shares * split.strip *
                       stages.numbers() * element_bytes(wide_dtype(problem.dtype));
  return plan;
}

std::string to_string(const CpuPlan& plan) {
  const CpuColumnSplit& columns = plan.columns;
  const char* isa = cpu::name_of(plan.isa);
  return plan.reads_columns ? concat("columns ", isa, " fold=", columns.fold,
                                     " strips=", columns.strips, " shares=", columns.shares)
                            : concat("rows ", isa, " pieces=", plan.rows.pieces);
}

}  // namespace ridgeline::norm
