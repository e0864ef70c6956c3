#pragma once

#include <cstdint>

namespace ridgeline::cuda {

struct Grid {
  std::int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

}  // namespace ridgeline::cuda
