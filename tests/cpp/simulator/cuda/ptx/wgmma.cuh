#pragma once

#include "tensor_core.h"

namespace ridgeline::cuda {

template <class S>
void pin(S& /*sums*/) {}
template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}

inline void begin_multiplies() {}

// Shared memory is read at the last moment, to catch a stage that is freed too early.
inline void end_multiplies() {
  __syncwarp();
  for (const simulator::Action& multiply : std::exchange(self().multiplies, {})) multiply();
  __syncwarp();
}

/// Gives the address of a row's byte in the matrix that a descriptor describes.
inline auto addresses_of(std::uint64_t descriptor, int first_row) {
  const int start = (descriptor & 0x3fff) << 4, eight_rows = (descriptor >> 32 & 0x3fff) << 4;
  require(descriptor >> 62 != 0 && (descriptor >> 49 & 7) == 0, "a layout that is not simulated");
  const int width = 256 >> (descriptor >> 62);
  return [=, shared = simulator::shared_memory()](int row, int byte) {
    const int plain = start + (first_row + row) / 8 * eight_rows + row % 8 * width + byte;
    return shared + (plain ^ (plain >> 7 & (width / 16 - 1)) << 4);
  };
}

template <class T, int kSelector, class S, int kSums>
void warpgroup_multiply(S (&sums)[kSums], std::uint64_t a, std::uint64_t b, std::uint32_t codes,
                        bool adds) {
  const simulator::Step<T> step(simulator::exchange({codes}), kSelector);
  const auto of_a = addresses_of(a, threadIdx.x / 32 % 4 * 16), of_b = addresses_of(b, 0);
  self().multiplies.emplace_back([=, &sums] {
    for (int i = 0; i < kSums; ++i) {
      sums[i] = (adds ? sums[i] : 0) + step.product(i, of_a, of_b);
      if constexpr (std::is_same_v<T, Float8>) {
        sums[i] =
            std::bit_cast<float>(std::bit_cast<std::uint32_t>(sums[i]) >> 10 << 10);  // 14 bits
      }
    }
  });
}

}  // namespace ridgeline::cuda
