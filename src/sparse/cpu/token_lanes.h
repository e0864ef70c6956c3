// For many tokens. A vector holds one column of several tokens, and each stored value scales the
// vectors that its code selects: half the multiplications of a dense product, and no shuffles.
#pragma once

#include "sparse/cpu/block.h"
#include "sparse/cpu/run.h"

namespace ridgeline::sparse::RIDGELINE_ISA {

template <class T>
class TokenLanes {
 public:
  static constexpr int kTokens = strip_tokens(kIsa);
  static constexpr int kColumns = QuadPair<T>::kBlock.columns();
  /// A strip of the input is larger than a band, so it is what should stay in the cache.
  static constexpr bool kBandByBand = false;

  /// A panel is [column][token].
  static void place(float* panel, int token, int column, V values) {
    for (int i = 0; i < kLanes<float>; ++i) panel[(column + i) * kTokens + token] = values.raw[i];
  }

  explicit TokenLanes(int /*tokens*/) {}

  [[gnu::flatten]] void add(const std::byte* block, const float* panel) {
    for (int pair = 0; pair < kPairs; ++pair) {
      prefetch_next<QuadPair<T>::kBlock.bytes()>(block, pair);
      prefetch_next<sizeof(float) * kColumns * kTokens>(panel, pair);
      V sums[2][kVectors] = {};
#pragma GCC unroll 1
      for (int quad = 0; quad < kColumns / kQuadColumns; ++quad) {
        add_quads(QuadPair<T>(block, pair, quad), panel + quad * kQuadColumns * kTokens, sums);
      }
      RIDGELINE_UNROLL
      for (int i = 0; i < 2 * kVectors; ++i) {
        add_block(sums_[2 * pair + i / kVectors][i % kVectors], sums[i / kVectors][i % kVectors]);
      }
    }
  }

  void read(int token, Sum<T> (&rows)[kBandRows]) const {
    for (int row = 0; row < kBandRows; ++row) {
      rows[row] = sums_[row][token / kLanes<float>][token % kLanes<float>];
    }
  }

 private:
  static constexpr int kVectors = kTokens / kLanes<float>;

  static void add_quads(QuadPair<T> quads, const float* columns, V (&sums)[2][kVectors]) {
    RIDGELINE_UNROLL
    for (int i = 0; i < kQuadValues; ++i) {
      const V values = quads.values(i / kStepValues);
      RIDGELINE_UNROLL
      for (int row = 0; row < 2; ++row) {
        const V value = values.raw[row * kStepValues + i % kStepValues];
        const std::size_t code = quads.codes() >> (16 * row + 2 * i) & 3;
        const float* x = columns + (i / 2 * kGroupColumns + code) * kTokens;
        RIDGELINE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = multiply_add(value, load(x + v * kLanes<float>), sums[row][v]);
        }
      }
    }
  }

  RunningSums<T> sums_[kBandRows][kVectors] = {};
};

}  // namespace ridgeline::sparse::RIDGELINE_ISA
