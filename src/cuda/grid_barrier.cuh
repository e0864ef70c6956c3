#pragma once

#include <cooperative_groups.h>

namespace ridgeline::cuda {

/// For all threads of a cooperative launch. What any wrote before it arrived, all see after they
/// have waited. Both steps are barriers of the block as well.
class GridBarrier {
 public:
  __device__ __forceinline__ void arrive() {
    token_ = cooperative_groups::this_grid().barrier_arrive();
  }

  __device__ __forceinline__ void wait() {
    cooperative_groups::this_grid().barrier_wait(std::move(token_));
  }

 private:
  cooperative_groups::grid_group::arrival_token token_{};
};

}  // namespace ridgeline::cuda
