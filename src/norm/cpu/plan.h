// How a problem is cut into tasks on the CPU. The cut depends on the problem alone, and so no
// result depends on the number of threads.
#pragma once

#include <string>

#include "cpu/isa.h"
#include "norm/call.h"

namespace ridgeline::norm {

/// A task is a piece of a cell: `stack` short runs, or a segment of a long one.
struct CpuRowSplit {
  static constexpr int64_t kPiece = 16384;
  int64_t stack = 1;
  Divisor segments;  // of a run
  Divisor pieces;    // of a cell
};

/// A slab is read as a matrix, with `fold` repeats in each row of `width`. A panel is a strip of
/// its columns, and a task is a share of a panel's rows.
struct CpuColumnSplit {
  static constexpr int kStrip = 512;
  static constexpr int kShareRows = 128;
  int64_t fold = 1, width = 0;
  int strip = 0;  // columns, in whole vectors of any instruction set
  Divisor strips, shares;
  /// The fewest panels that hold whole statistics.
  int64_t unit_panels = 1;
};

struct CpuPlan {
  cpu::Isa isa = cpu::Isa::baseline;
  bool reads_columns = false;
  CpuRowSplit rows;
  CpuColumnSplit columns;
  /// What a reduction needs: partial results per cell, and other memory.
  int64_t parts = 0, scratch_bytes = 0;
};

CpuPlan make_cpu_plan(const Problem& problem, Stages stages);

std::string to_string(const CpuPlan& plan);

}  // namespace ridgeline::norm
