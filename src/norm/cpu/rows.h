// Reduce and apply for long runs. A task is a piece of one run.
#pragma once

#include <utility>

#include "cpu/parallel.h"
#include "norm/cpu/strip.h"
#include "norm/split.h"

namespace ridgeline::norm {

/// Merges `term(first)` to `term(first + count - 1)` as a balanced tree.
template <class Term>
auto merge_pairwise(int64_t first, int64_t count, const Term& term) -> decltype(term(0)) {
  if (count == 0) return {};
  if (count == 1) return term(first);
  const int64_t half = count / 2;
  return merge(merge_pairwise(first, half, term), merge_pairwise(first + half, count - half, term));
}

inline RowSplit cpu_row_split(const Problem& problem) {
  constexpr int64_t kPiece = int64_t{32} * kStrip;
  return {.pieces = ceil_div(problem.run, kPiece), .piece_size = kPiece};
}

template <class T, class Pass>
struct CpuRows {
  using A = Wide<T>;
  using Total = typename Pass::Total;
  const Pass& pass;
  ThreadPool* threads;

  void reduce() const {
    for_each_piece([&](const RowPiece& piece, int64_t index) {
      const SameLanes<A> prior{pass.prior(piece.cell)};
      static_cast<Total*>(pass.partials)[index] = merge_pairwise(
          0, strips(piece), [&](int64_t i) { return total_of(strip(piece, i), prior); });
    });
  }

  void apply() const {
    for_each_piece([&](const RowPiece& piece, int64_t /*index*/) {
      const SameLanes<A> lanes{pass.coefficients(pass.published(piece.cell), piece.cell)};
      for (int64_t i = 0; i < strips(piece); ++i) strip(piece, i).apply(pass, lanes);
    });
  }

 private:
  static int64_t strips(const RowPiece& piece) { return ceil_div(piece.end - piece.begin, kStrip); }

  static Strip<T> strip(const RowPiece& piece, int64_t i) {
    const int64_t at = piece.begin + i * kStrip;
    return {at, static_cast<int>(std::min<int64_t>(kStrip, piece.end - at))};
  }

  template <class Task>
  void for_each_piece(const Task& task) const {
    const Problem& problem = pass.problem;
    const RowSplit split = cpu_row_split(problem);
    cpu::for_each_task(threads, problem.cells() * split.parts(problem),
                       std::min<int64_t>(problem.run, split.piece_size),
                       [&](int64_t index) { task(RowPiece(problem, split, 1, index), index); });
  }

  Total total_of(Strip<T> strip, SameLanes<A> lanes) const {
    if constexpr (Pass::kBackward) {
      return sum(strip, lanes);
    } else {
      lanes.all.centre = widen(static_cast<const T*>(pass.input)[strip.at]);
      const Total total = sum(strip, lanes);
      // A first value more than three deviations out has cost digits: sum again around the mean.
      const A distance = total.mean - std::exchange(lanes.all.centre, total.mean);
      return distance * distance * total.count > 9 * total.m2 ? sum(strip, lanes) : total;
    }
  }

  Total sum(Strip<T> strip, const SameLanes<A>& lanes) const {
    Buffer<A> first;
    Buffer<A> second;
    strip.terms(pass, lanes, first, second);

    // Separate accumulators, since the compiler may not reorder a sum to vectorise it.
    constexpr int kWays = 8;
    const int padded = static_cast<int>(round_up(strip.size, kWays));
    for (int i = strip.size; i < padded; ++i) first[i] = second[i] = 0;
    std::array<A, kWays> sums{};
    std::array<A, kWays> products{};
    for (int i = 0; i < padded; i += kWays) {
#pragma omp simd
      for (int way = 0; way < kWays; ++way) {
        sums[way] += first[i + way];
        products[way] += first[i + way] * second[i + way];
      }
    }
    for (int way = 1; way < kWays; ++way) {
      sums[0] += sums[way];
      products[0] += products[way];
    }
    return Total::from_sums(static_cast<A>(strip.size), lanes.all.centre, sums[0], products[0]);
  }
};

}  // namespace ridgeline::norm
