// Choosing a GPU kernel: a pure function of the sizes and the card.
#pragma once

#include <string>

#include "core/gpu.h"
#include "sparse/tiles.h"

namespace ridgeline::sparse {

struct Sizes {
  int64_t rows, columns, tokens;
  DType dtype;
};

inline constexpr int kMaxStages = 12;
/// More than they need, since the stages follow and must be aligned.
inline constexpr int kSignalBytes = 1024;

struct Plan {
  int algorithm = 0;
  int tile = 0;
  /// A cluster's blocks either divide the columns of one tile, or share the tokens of neighbouring
  /// tiles. At most one of the two is above one.
  int splits = 1, sharers = 1;
  int stages = 0;
  int shared_bytes = 0;

  /// What each sharer fetches of a tile's tokens.
  int box_tokens = 0;

  /// A job is the tiles that one cluster computes together.
  int64_t row_jobs = 0, token_jobs = 0;
  int64_t clusters = 0;
  /// The last jobs are cut in two if they would leave half of the clusters idle.
  int64_t halved_jobs = 0;

  RIDGELINE_INLINE int cluster_blocks() const { return splits * sharers; }
  RIDGELINE_INLINE int64_t jobs() const { return row_jobs * token_jobs; }
  RIDGELINE_INLINE int64_t pieces() const { return jobs() + halved_jobs; }
};

/// A job's place in the result.
struct Job {
  int64_t row, token;
};

/// Jobs that run together form a rectangle, so that they find each other's operands in L2.
RIDGELINE_INLINE Job job_at(const Plan& plan, unsigned index) {
  constexpr unsigned kStripJobs = 8;
  const auto across = static_cast<unsigned>(plan.token_jobs);
  const unsigned first = index / across / kStripJobs * kStripJobs;
  const unsigned height =
      std::min(unsigned{kStripJobs}, static_cast<unsigned>(plan.row_jobs) - first);
  const unsigned inner = index - first * across;
  return {first + inner % height, inner / height};
}

int algorithm_count(DType dtype, const Gpu& gpu);

/// `algorithm` is at most `algorithm_count`, and zero chooses.
Plan make_plan(const Sizes& sizes, int algorithm, const Gpu& gpu);

std::string describe(const Plan& plan);

}  // namespace ridgeline::sparse
