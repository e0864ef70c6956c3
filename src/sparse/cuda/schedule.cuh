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
static_assert(sizeof(Signals) <= kSignalBytes);

/// What a block computes at a time: its tile of a job, or half of that tile's bands.
struct Piece {
  int64_t band, token;
  bool halved;
};

/// The block's pieces, and a place in its ring of stages. Shared memory holds the signals, the
/// ring, and then the other blocks' partial sums.
class Schedule {
 public:
  /// Every thread of the cluster must make one.
  __device__ __forceinline__ Schedule(const Product& product, const Plan& plan, Kernel kernel)
      : product_(product), plan_(plan), kernel_(kernel) {
    const int rank = blockIdx.x & (plan.cluster_blocks() - 1);
    split_ = kernel.can_split() && plan.splits > 1 ? rank : 0;
    sharer_ = rank - split_;
    first_ = product.packing.blocks * split_ >> log2(plan.splits);
    end_ = product.packing.blocks * (split_ + 1) >> log2(plan.splits);

    if (threadIdx.x < kMaxStages) {
      signals().filled[threadIdx.x].expect(1);
      // This block's computing threads, and a lane from each of the other sharer's warps.
      signals().emptied[threadIdx.x].expect(kernel.computing_threads() / cuda::kWarp *
                                            (cuda::kWarp + plan.sharers - 1));
      if (threadIdx.x == 0) signals().partial_sums.expect(1);
      cuda::publish_signals();
    }
    __syncthreads();
    if (plan.cluster_blocks() > 1) cuda::sync_cluster();
  }

 protected:
  __device__ __forceinline__ unsigned first_piece() const {
    return blockIdx.x >> log2(plan_.cluster_blocks());
  }

  __device__ __forceinline__ Piece piece_at(unsigned index) const {
    const auto whole = static_cast<unsigned>(plan_.jobs() - plan_.halved_jobs);
    const bool halved = kernel_.can_halve() && index >= whole;
    const Job job = job_at(plan_, halved ? whole + (index - whole) / 2 : index);
    const int skipped = halved ? (index - whole) % 2 * kernel_.bands / 2 : 0;
    // The last tile moves back rather than overhang. What it repeats gets the same bits again.
    const int64_t last_token = std::max<int64_t>(product_.input.count - kernel_.tokens, 0);
    return {(job.row * plan_.sharers + sharer_) * kernel_.bands + skipped,
            std::min(job.token * kernel_.tokens, last_token), halved};
  }

  __device__ __forceinline__ std::byte* stage() const { return ring_at(stage_); }
  __device__ __forceinline__ std::byte* after_ring() const { return ring_at(plan_.stages); }
  __device__ __forceinline__ Signals& signals() const {
    return *reinterpret_cast<Signals*>(shared_);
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
  __device__ __forceinline__ std::byte* ring_at(int stage) const {
    return shared_ + kSignalBytes + stage * kernel_.stage_bytes();
  }

  std::byte* shared_ = cuda::held_shared_memory();
  Kernel kernel_;
  int stage_ = 0;
};

}  // namespace ridgeline::sparse
