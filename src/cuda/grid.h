#pragma once

#include <cstdint>

namespace ridgeline::cuda {

inline constexpr int kWarp = 32;

struct Grid {
  std::int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

/// Divides a block into groups of threads. These bits of a thread's index number it in its group.
struct Lanes {
  int first_bit = 0, bits = 0;
};

}  // namespace ridgeline::cuda
