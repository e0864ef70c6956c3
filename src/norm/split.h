// How a problem is cut into work, and the limits that the kernels are compiled for.
#pragma once

#include <algorithm>

#include "norm/problem.h"

namespace ridgeline::norm {

inline constexpr int kThreads = 256;
/// A tile then has at most a column per thread.
inline constexpr int kMaxTilePacks = 32;
/// In the one-kernel column strategy each thread merges its statistic's columns one by one.
inline constexpr int kMaxTileStatistic = 64;
/// What a block gets without opting in to more, less its static shared memory.
inline constexpr int kMaxResidentBytes = 47 * 1024;
/// The pipeline kernel's streaming threads and tiles, at most.
inline constexpr int kPipelineLanes = 512;
inline constexpr int kMaxSlots = 7;

/// More values per accumulator would cost digits.
inline constexpr int kMaxPacksPerThread = 256;

/// The held kernel's block. In a *step* each thread copies two packs, and a *slot* of shared memory
/// holds them. The ring is the slots that are used over and over, and the steps in flight.
inline constexpr int kHeldThreads = 512;
inline constexpr int kStepPacks = 2;
inline constexpr int kSlotBytes = kHeldThreads * kStepPacks * kPackBytes;
inline constexpr int kRingSlots = 4;

/// The numbers that shared memory keeps of a column's coefficients.
constexpr int coefficient_fields(bool backward) { return backward ? 6 : 4; }

/// A batch: the loads of each tensor that a thread has in flight.
inline constexpr int kBatch = 4;
/// Of the column kernels. Backward keeps twice as much in registers. With four blocks, forward
/// would spill them on Turing and Blackwell.
constexpr int blocks_per_multiprocessor(bool backward, int target) {
  if (backward) return 2;
  return target >= 80 && target <= 90 ? 4 : 3;
}

/// The elements [begin, end): aligned packs in [body, tail), and edge elements on either side.
struct Span {
  int64_t begin, body, tail, end;

  RIDGELINE_INLINE Span(int64_t first, int64_t length, int pack)
      : begin(first),
        body(std::min(round_up(first, pack), first + length)),
        tail(std::max((first + length) / pack * pack, body)),
        end(first + length) {}

  RIDGELINE_INLINE int edges() const { return static_cast<int>(body - begin + end - tail); }
  RIDGELINE_INLINE int64_t edge(int i) const {
    return begin + i < body ? begin + i : tail + i - (body - begin);
  }
};

/// Each run is cut into pieces, and `lanes` threads share a piece.
struct RowSplit {
  int lanes = 1;
  Divisor pieces;
  int64_t piece_size = 1;

  int64_t parts(const Problem& problem) const { return problem.repeats * pieces; }
};

/// One piece of one run. Pieces are numbered as their partial results are: by cell, then part.
struct RowPiece {
  Cell cell;
  Span run;
  int64_t begin, end;
  bool owns_edges;

  RIDGELINE_INLINE RowPiece(const Problem& problem, const RowSplit& split, int pack, int64_t index)
      : RowPiece(problem, split, pack, index / split.pieces, index % split.pieces) {}

 private:
  RIDGELINE_INLINE RowPiece(const Problem& problem, const RowSplit& split, int pack, int64_t row,
                            int64_t piece)
      : cell(problem.cell_at(row / problem.repeats)),
        run(problem.offset_of_run(cell, row % problem.repeats), problem.run, pack),
        begin(std::min(run.body + piece * split.piece_size, run.tail)),
        end(std::min(begin + split.piece_size, run.tail)),
        owns_edges(piece == 0) {}
};

/// A slab's packs are read as a matrix `period` packs wide. It joins `fold` repeats into a row, the
/// fewest that make whole packs, so each lane of each pack stays in one column at any width.
/// A block takes a tile, `tile_packs` wide, and a share of the rows.
struct ColumnSplit {
  int64_t period = 1;
  int fold = 1;
  Divisor tile_packs;
  int tile_rows = 1;
  Divisor tiles;
  int64_t shares = 1, share_batches = 1;

  int64_t blocks(const Problem& problem) const { return problem.slabs * tiles * shares; }
  int64_t parts(const Problem& problem) const { return shares * fold * problem.run; }
};

/// A *panel* is all rows of one slab's tile of columns, and has whole statistics. A team of blocks
/// shares its rows. If there are fewer teams than panels, they take them in rounds.
struct HeldSplit {
  int tile_packs = 1, tile_rows = 1;
  Divisor tiles, teams;
  int64_t panels = 0;
  int shares = 1;  // the blocks of a team

  int steps = 0;
  int held_slots = 0;  // beside the ring
  int coefficient_bytes = 0, shared_bytes = 0;

  /// A block merges its team's totals of so many columns, each by so many threads.
  int owned_columns = 0, owner_lanes = 1;

  int64_t blocks() const { return teams * shares; }
};

}  // namespace ridgeline::norm
