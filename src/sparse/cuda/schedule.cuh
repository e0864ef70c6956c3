// What the loading and the computing threads of a Hopper block agree on.
#pragma once

#include "cuda/ptx/bulk.cuh"
#include "cuda/reduce.cuh"
#include "sparse/plan.h"
#include "sparse/product.h"

namespace ridgeline::sparse {

struct Signals {
  cuda::CopySignal filled[kMaxStages], emptied[kMaxStages];
  cuda::CopySignal partial_sums;
};
static_assert(sizeof(Signals) == kSignalBytes);

/// The block's jobs, and a place in its ring of stages. After the ring, shared memory holds the
/// other blocks' partial sums and then the signals.
class Schedule {
 public:
  /// Every thread of the cluster must make one.
  __device__ __forceinline__ Schedule(const Product& product, const Plan& plan, Kernel kernel)
      : product_(product), plan_(plan), bands_(kernel.bands), stage_bytes_(kernel.stage_bytes()) {
    const int rank = blockIdx.x & (plan.cluster_blocks() - 1);
    split_ = kernel.can_split() && plan.splits > 1 ? rank : 0;
    sharer_ = rank - split_;
    first_ = product.packing.blocks * split_ >> log2(plan.splits);
    end_ = product.packing.blocks * (split_ + 1) >> log2(plan.splits);

    if (threadIdx.x < kMaxStages) {
      signals().filled[threadIdx.x].expect(1);
      signals().emptied[threadIdx.x].expect(kernel.computing_threads() / cuda::kWarp *
                                            plan.sharers);
      if (threadIdx.x == 0) signals().partial_sums.expect(1);
      cuda::publish_signals();
    }
    __syncthreads();
    if (plan.cluster_blocks() > 1) cuda::sync_cluster();
  }

 protected:
  __device__ __forceinline__ unsigned first_job() const {
    return blockIdx.x >> log2(plan_.cluster_blocks());
  }
  __device__ __forceinline__ int64_t first_band(const Job& job) const {
    return (job.row * plan_.sharers + sharer_) * bands_;
  }

  __device__ __forceinline__ std::byte* stage() const { return at(stage_ * stage_bytes_); }
  __device__ __forceinline__ std::byte* after_ring() const {
    return at(plan_.stages * stage_bytes_);
  }
  __device__ __forceinline__ Signals& signals() const {
    return *reinterpret_cast<Signals*>(at(plan_.shared_bytes - kSignalBytes));
  }
  __device__ __forceinline__ cuda::CopySignal& filled() const { return signals().filled[stage_]; }
  __device__ __forceinline__ cuda::CopySignal& emptied() const { return signals().emptied[stage_]; }

  __device__ __forceinline__ void next_stage() {
    if (++stage_ < plan_.stages) return;
    stage_ = 0;
    round_ ^= 1;
  }

  const Product& product_;
  const Plan& plan_;
  int split_, sharer_;  // the rank in the cluster is their sum
  int first_, end_;     // this block's part of each band
  int round_ = 0;

 private:
  static __device__ __forceinline__ int log2(int power) { return __ffs(power) - 1; }
  static __device__ __forceinline__ std::byte* at(int offset) {
    return cuda::aligned_shared_memory() + offset;
  }

  int bands_, stage_bytes_;
  int stage_ = 0;
};

}  // namespace ridgeline::sparse
