#pragma once

#include <string>

#include "core/gpu.h"
#include "norm/call.h"
#include "norm/split.h"
#include "norm/tuning.h"

namespace ridgeline::norm {

/// The pipeline's shared memory, beside its tiles.
inline constexpr int kPipelineStateBytes = 2560;

/// A statistic's values wait in shared memory, as a team of pieces.
struct ResidentSplit {
  RowSplit rows;
  Divisor team;
  int64_t blocks = 0;
  int tile_bytes = 0;
  int slots = 1;  // tiles per block
  /// A team of several takes the pipeline. These count its steps, which are a piece per block.
  int lag = 0, prefetch_steps = 0;
};

/// How a call runs on a GPU. The members of other strategies are unused, except that `resident`
/// falls back on `rows`, and `held` on `columns`, if their blocks cannot all run at once.
struct Plan {
  Strategy strategy = Strategy::rows;
  Stages stages;
  int pack = 1;  // elements
  bool chained = false;

  RowSplit reduce_rows, apply_rows;           // `block` uses the first for both
  ColumnSplit reduce_columns, apply_columns;  // `tile` uses the first for both
  ResidentSplit resident;
  HeldSplit held;
  /// With one sample, a block has all that its channels' gradients sum over, and writes them.
  bool finishes = false;

  /// Room for partial results, per cell.
  int64_t parts = 0;
};

/// `aligned`: every large tensor starts on a pack boundary.
Plan make_plan(const Problem& problem, Stages stages, bool aligned, const Gpu& gpu,
               const Tuning& tuning);

/// The same plan for a card with fewer multiprocessors: blocks that wait for each other fit on it,
/// and need no more workspace than before. Other kernels share a card well as they are.
Plan leave_room(Plan plan, const Problem& problem, const Gpu& gpu, const Tuning& tuning);

/// The threads that share a small reduction: up to a warp, or else a block.
int lanes_for_terms(int64_t terms);

std::string to_string(const Plan& plan);

}  // namespace ridgeline::norm
