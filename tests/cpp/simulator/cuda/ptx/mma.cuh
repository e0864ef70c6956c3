#pragma once

#include "tensor_core.h"

namespace ridgeline::cuda {

inline uint4 load_matrices(const void* shared_row) {
  require(is_aligned(shared_row, 16), "a misaligned row");
  const auto* row =
      reinterpret_cast<const std::uint32_t*>(simulator::twin(self().rank, shared_row, 16));
  const simulator::WarpWords& rows = simulator::exchange({row[0], row[1], row[2], row[3]});
  const unsigned r = threadIdx.x % 32 / 4, word = threadIdx.x % 4;
  return {rows[r][word], rows[8 + r][word], rows[16 + r][word], rows[24 + r][word]};
}

inline std::uint32_t widen_float8_pair(std::uint16_t pair) {
  const auto both = std::bit_cast<std::array<Float8, 2>>(pair);
  return std::bit_cast<std::uint32_t>(
      std::array{narrow<Half>(widen(both[0])), narrow<Half>(widen(both[1]))});
}

template <class T, int kSelector, class S>
void warp_multiply(S* sums, uint4 a, uint4 b, std::uint32_t codes) {
  const simulator::WarpWords& lanes =
      simulator::exchange({codes, a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w});
  const auto in_word = [&](int group, int word, int byte) {
    return reinterpret_cast<const std::byte*>(&lanes[group * 4 + byte % 16 / 4][word]) + byte % 4;
  };
  const auto of_a = [&](int row, int byte) {
    return in_word(row % 8, 1 + row / 8 + byte / 16 * 2, byte);
  };
  const auto of_b = [&](int column, int byte) { return in_word(column, 5 + byte / 16, byte); };
  const simulator::Step<T> step(lanes, kSelector);
  for (int i = 0; i < 4; ++i) sums[i] += step.product(i, of_a, of_b);
}

}  // namespace ridgeline::cuda
