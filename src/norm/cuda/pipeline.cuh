// All stages at once, where a statistic is spread over the shared memory of many multiprocessors.
//
// Each has one block, which takes every gridDim.x-th piece through a ring of tiles. The streaming
// threads reduce one piece, then apply and refill an older one. In between, an exchange warp per
// tile swaps totals with the other holders of the statistic. Under full load that takes about 8 us,
// so the point of the ring is that no streaming thread ever does it, or has to wait for it.
#pragma once

#include "norm/cuda/mailboxes.cuh"
#include "norm/cuda/resident_tile.cuh"

namespace ridgeline::norm {

template <class E>
struct Pipeline {
  using Pass = typename E::Pass;
  using Total = typename Pass::Total;

  /// What the streaming threads and a tile's exchange warp tell each other.
  struct SlotState {
    cuda::Signal reduced, decided;
    Total of_warp[kPipelineLanes / cuda::kWarp];
    Extent now, next;
    Coefficients<float> coefficients, next_prior;
  };

  const Pass& pass;
  const ResidentSplit& split;
  int64_t pieces;
  SlotState* states;
  E elements{pass};

  __device__ __forceinline__ void open() const {
    if (threadIdx.x < split.slots) {
      SlotState& state = states[threadIdx.x];
      state.reduced.expect(split.rows.lanes);
      state.decided.expect(cuda::kWarp);
      announce(state, first_index(threadIdx.x));
    }
    __syncthreads();
  }

  __device__ __forceinline__ void stream() const {
    for (int slot = 0; slot < split.slots; ++slot) {
      tile(slot).fetch_from(states[slot].next, 0);
      cuda::close_copy_group();
    }
    // `ahead` runs `lag` pieces in front of `behind`.
    int64_t ahead = blockIdx.x;
    int64_t behind = ahead - int64_t{split.lag} * gridDim.x;
    Turn reducing, applying;
#pragma unroll 1
    for (; behind < pieces; ahead += gridDim.x, behind += gridDim.x) {
      if (ahead < pieces) reduce(reducing.take(split.slots));
      if (behind >= 0) apply(applying.take(split.slots));
    }
  }

  __device__ __forceinline__ void exchange(int slot) const {
    const int lane = threadIdx.x % cuda::kWarp;
    const int64_t stride = int64_t{split.slots} * gridDim.x;
    SlotState& state = states[slot];
    int round = 0;
#pragma unroll 1
    for (int64_t index = first_index(slot); index < pieces; index += stride, ++round) {
      const RowPiece piece = piece_at(index);
      const Edge edge = Edge::of(piece, lane);
      Total total =
          edge.present ? total_of_edge(elements, pass.prior(piece.cell), edge.at) : Total{};

      state.reduced.wait(round);
      if (lane < split.rows.lanes / cuda::kWarp) total = merge(total, state.of_warp[lane]);
      post(cuda::reduce_lanes(total, cuda::kWarp), piece.cell, index);
      prefetch(index + int64_t{split.prefetch_steps} * gridDim.x);
      if (lane == 0) {
        state.now = Extent::of(piece);
        announce(state, index + stride);
      }
      decide(state, piece.cell, index);
      __syncwarp();
      const Coefficients<float> coefficients = state.coefficients;
      state.decided.arrive();
      if (edge.present) apply_to_edge(elements, coefficients, edge.at);
    }
  }

 private:
  struct Turn {
    int slot = 0, round = 0;

    __device__ __forceinline__ Turn take(int slots) {
      const Turn taken = *this;
      *this = slot + 1 < slots ? Turn{slot + 1, round} : Turn{0, round + 1};
      return taken;
    }
  };

  __device__ __forceinline__ ResidentTile<E> tile(int slot) const {
    return {elements, split.rows, slot};
  }

  __device__ __forceinline__ RowPiece piece_at(int64_t index) const {
    return {pass.problem, split.rows, kFullPack<typename E::Value>, index};
  }

  static __device__ __forceinline__ int64_t first_index(int slot) {
    return blockIdx.x + int64_t{slot} * gridDim.x;
  }

  __device__ __forceinline__ void reduce(Turn turn) const {
    SlotState& state = states[turn.slot];
    cuda::wait_for_copy_groups(split.slots - 1 - split.lag);
    const Total own = tile(turn.slot).reduce(state.next, state.next_prior);
    const Total total = cuda::reduce_lanes(own, cuda::kWarp);
    if (threadIdx.x % cuda::kWarp == 0) state.of_warp[threadIdx.x / cuda::kWarp] = total;
    state.reduced.arrive();
  }

  __device__ __forceinline__ void apply(Turn turn) const {
    const SlotState& state = states[turn.slot];
    state.decided.wait(turn.round);
    tile(turn.slot).apply_and_refill(state.now, state.coefficients, state.next);
    cuda::close_copy_group();
  }

  __device__ __forceinline__ void announce(SlotState& state, int64_t index) const {
    state.next = {};
    if (index >= pieces) return;
    const RowPiece piece = piece_at(index);
    state.next = Extent::of(piece);
    state.next_prior = pass.prior(piece.cell);
  }

  __device__ __forceinline__ void prefetch(int64_t index) const {
    const int lane = threadIdx.x % cuda::kWarp;
    if (split.prefetch_steps == 0 || index >= pieces || lane >= E::kStreams) return;
    const Extent extent = Extent::of(piece_at(index));
    const auto* stream = static_cast<const typename E::Value*>(elements.stream(lane));
    if (extent.size > 0) cuda::prefetch_to_l2(stream + extent.begin, extent.size * sizeof(*stream));
  }

  __device__ __forceinline__ void post(Total total, Cell cell, int64_t index) const {
    if (threadIdx.x % cuda::kWarp != 0) return;
    mailboxes(pass, pieces)[index].post(pass.weigh(total, cell));
    if (Pass::kBackward) static_cast<Total*>(pass.partials)[index] = total;
  }

  // Every holder merges the same mail in the same order, so all get the same bits.
  __device__ __forceinline__ void decide(SlotState& state, Cell cell, int64_t index) const {
    const int64_t member = index % split.team;
    const Total total = cuda::Mailbox<Total>::template receive_all<8, 200>(
        mailboxes(pass, pieces) + index - member, static_cast<int>(split.team), cuda::kWarp);
    if (threadIdx.x % cuda::kWarp != 0) return;
    const auto summary = pass.conclude(total, cell);
    state.coefficients = pass.coefficients(summary, cell);
    if (Pass::kFinishesLast && member == 0) pass.publish(summary, cell);
  }
};

template <class E, class Pass = typename E::Pass>
__global__ void __launch_bounds__(kPipelineLanes + kMaxSlots * cuda::kWarp, 1)
    normalise_in_pipeline(const __grid_constant__ Pass pass,
                          const __grid_constant__ ResidentSplit split, int64_t pieces) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  auto& states = cuda::static_shared<typename Pipeline<E>::SlotState[kMaxSlots]>();
  static_assert(sizeof(states) <= kPipelineStateBytes);
  cuda::allow_next_kernel();
  const Pipeline<E> pipeline{pass, split, pieces, states};
  pipeline.open();
  if (threadIdx.x < split.rows.lanes) {
    pipeline.stream();
  } else {
    pipeline.exchange((threadIdx.x - split.rows.lanes) / cuda::kWarp);
  }
#else
  __trap();
#endif
}

}  // namespace ridgeline::norm
