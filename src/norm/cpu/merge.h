#pragma once

#include "norm/passes.h"

namespace ridgeline::norm {

/// Merging a partial result costs about as much as streaming so many elements.
inline constexpr int64_t kMergeCost = 64;

/// Merges `term(first)` to `term(first + count - 1)` as a balanced tree.
template <class Term>
auto merge_pairwise(int64_t first, int64_t count, const Term& term) -> decltype(term(0)) {
  if (count == 0) return {};
  if (count == 1) return term(first);
  const int64_t half = count / 2;
  return merge(merge_pairwise(first, half, term), merge_pairwise(first + half, count - half, term));
}

template <class Pass>
void merge_statistic(const Pass& pass, int64_t statistic) {
  const StatisticParts parts(pass, statistic);
  pass.publish(pass.conclude(merge_pairwise(0, parts.count(), parts), parts.first), parts.first);
}

}  // namespace ridgeline::norm
