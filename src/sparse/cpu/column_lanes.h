// For few tokens. A vector holds stored values of two rows, and their codes permute a vector of the
// token's columns to match. The weight is read once, in order, at the speed of memory.
#pragma once

#include "sparse/cpu/block.h"

namespace ridgeline::sparse::RIDGELINE_ISA {

template <class T>
class ColumnLanes {
 public:
  static constexpr int kTokens = 8;
  static constexpr int kColumns = QuadPair<T>::kBlock.columns();
  /// The input is small, so a band stays in the cache for all of it.
  static constexpr bool kBandByBand = true;

  /// A panel is [token][column].
  static void place(float* panel, int token, int column, V values) {
    store(panel + token * kColumns + column, values);
  }

  explicit ColumnLanes(int tokens) : tokens_(tokens) {
    std::fill_n(sums_, kPairs * tokens, RunningSums<T>{});
  }

  [[gnu::flatten]] void add(const std::byte* block, const float* panel) {
    constexpr int kSteps = kColumns / kLanes<float>;
    const int tokens = tokens_;
    for (int pair = 0; pair < kPairs; ++pair) {
      prefetch_next<QuadPair<T>::kBlock.bytes()>(block, pair);
      V values[kSteps];
      Ints columns[kSteps];
#pragma GCC unroll 32
      for (int step = 0; step < kSteps; ++step) {
        const QuadPair<T> quads(block, pair, step / kQuadSteps);
        values[step] = quads.values(step % kQuadSteps);
        columns[step] = quads.columns(step % kQuadSteps);
      }
      for (int token = 0; token < tokens; ++token) {
        V sum = 0;
#pragma GCC unroll 32
        for (int step = 0; step < kSteps; ++step) {
          const V x = load(panel + token * kColumns + step * kLanes<float>);
          sum = multiply_add(values[step], permute(x.raw, columns[step]), sum);
        }
        add_block(sums_[pair * tokens + token], sum);
      }
    }
  }

  void read(int token, Sum<T> (&rows)[kBandRows]) const {
    for (int pair = 0; pair < kPairs; ++pair) {
      const RunningSums<T> sums = sums_[pair * tokens_ + token];
      rows[2 * pair] = add_lanes(half_of<0>(sums));
      rows[2 * pair + 1] = add_lanes(half_of<1>(sums));
    }
  }

 private:
  int tokens_;
  RunningSums<T> sums_[kPairs * kTokens];
};

}  // namespace ridgeline::sparse::RIDGELINE_ISA
