#pragma once

#include "cuda_runtime.h"

namespace ridgeline::cuda {

class GridBarrier {
 public:
  static void arrive() { simulator::arrive_in_grid(); }
  static void wait() { simulator::wait_for_grid(); }
};

}  // namespace ridgeline::cuda
