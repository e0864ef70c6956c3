// All stages at once for long runs, reading memory only once. A block holds a piece in shared
// memory, and a team of blocks holds a statistic and swaps totals through mailboxes. Several teams
// share each multiprocessor, so one streams while another waits.
//
// A thread reads only the slots that it filled, so the tile needs no barrier, and each slot is
// refilled for the next piece as soon as it has been used.
#pragma once

#include "cuda/reduce.cuh"
#include "norm/cuda/walk.cuh"
#include "norm/plan.h"

namespace ridgeline::norm {

/// The packs of a piece. It fits in shared memory, so positions in it are small.
struct Extent {
  int64_t begin = 0;
  int size = 0;

  __device__ __forceinline__ static Extent of(const RowPiece& piece) {
    return {piece.begin, static_cast<int>(piece.end - piece.begin)};
  }
};

template <class E>
class ResidentTile {
  using T = typename E::Value;
  static constexpr int V = kFullPack<T>;
  static constexpr int kPacks = kBatch / E::kStreams;

 public:
  __device__ __forceinline__ ResidentTile(const E& elements, const ResidentSplit& split)
      : elements_(elements), capacity_(static_cast<int>(split.rows.piece_size)) {}

  /// Starts loading this thread's packs from position `least` on.
  __device__ __forceinline__ void fetch_from(Extent piece, int least) const {
    const int own = threadIdx.x * V;
#pragma unroll 1
    for (int at = own + ((least + stride() - 1 - own) & -stride()); at < piece.size; at += stride()) {
      fetch(piece, at);
    }
  }

  __device__ __forceinline__ void prefetch(Extent piece, int most) const {
    const int size = min(piece.size, most);
    if (threadIdx.x < E::kStreams && size > 0) {
      cuda::prefetch_to_l2(stream(threadIdx.x) + piece.begin, size * sizeof(T));
    }
  }

  __device__ __forceinline__ void reduce(Extent piece, Tally<float, 1>& tally) const {
    reduce_packs<kPacks>(elements_, walk(piece), loader<Reuse::again>(piece), tally, [] {});
  }

  __device__ __forceinline__ void apply_and_refill(Extent piece, Coefficients<float> coefficients,
                                                   Extent next) const {
    const auto use = [&](const auto& operands, int position) {
      elements_.apply(operands, {coefficients}, piece.begin + position);
      if (position < next.size) fetch(next, position);
    };
    walk_packs<kPacks>(walk(piece), loader<Reuse::never>(piece), [](const auto&) {}, use, [] {});
    if (next.size > piece.size) fetch_from(next, piece.size);
  }

 private:
  static __device__ __forceinline__ int stride() { return blockDim.x * V; }

  static __device__ __forceinline__ BasicWalk<int> walk(Extent piece) {
    return {static_cast<int>(threadIdx.x) * V, piece.size, stride(), kPacks * stride()};
  }

  __device__ __forceinline__ const T* stream(int i) const {
    return static_cast<const T*>(elements_.stream(i));
  }

  __device__ __forceinline__ Pack<T, V>& slot(int stream, int position) const {
    extern __shared__ uint4 tile[];
    return reinterpret_cast<Pack<T, V>&>(reinterpret_cast<T*>(tile)[stream * capacity_ + position]);
  }

  __device__ __forceinline__ void fetch(Extent piece, int position) const {
    for (int i = 0; i < E::kStreams; ++i) {
      cuda::copy_async(&slot(i, position), stream(i) + piece.begin + position);
    }
  }

  template <Reuse kReuse>
  __device__ __forceinline__ auto loader(Extent piece) const {
    return [this, piece](int position) {
      typename E::template Operands<V> operands;
      for (int i = 0; i < E::kStreams; ++i) operands.streams[i] = slot(i, position);
      elements_.template load_extras<kReuse>(operands, piece.begin + position);
      return operands;
    };
  }

  const E& elements_;
  int capacity_;
};

/// From each thread's total to the coefficients of piece `index`, with the same summary in every
/// block of its team. Only the first warp works, which leaves the cores to other blocks.
template <class Pass>
__device__ __forceinline__ Coefficients<float> agree(const Pass& pass, const ResidentSplit& split,
                                                     typename Pass::Total total, Cell cell,
                                                     int64_t index, int64_t pieces) {
  using Total = typename Pass::Total;
  __shared__ Coefficients<float> coefficients;
  total = cuda::reduce_block(total);
  if (threadIdx.x < cuda::kWarp) {
    Total* partials = static_cast<Total*>(pass.partials);
    if (Pass::kBackward && threadIdx.x == 0) partials[index] = total;
    total = pass.weigh(total, cell);
    const auto member = static_cast<int>(blockIdx.x % split.team);
    if (split.team > 1) {
      Total* mailboxes = partials + pieces + index - member;
      if (threadIdx.x == 0) cuda::post(mailboxes + member, total);
      total = cuda::receive_all(mailboxes, static_cast<int>(split.team));
    }
    if (threadIdx.x == 0) {
      const auto summary = pass.conclude(total, cell);
      coefficients = pass.coefficients(summary, cell);
      if (!Pass::kBackward && member == 0) pass.publish(summary, cell);
    }
  }
  __syncthreads();
  return coefficients;
}

template <class E>
__global__ void __launch_bounds__(kThreads, kResidentThreadsPerMultiprocessor / kThreads)
    normalise_resident(const __grid_constant__ typename E::Pass pass,
                       const __grid_constant__ ResidentSplit split, int64_t pieces) {
  cuda::allow_next_kernel();
  const E elements{pass};
  const ResidentTile<E> tile(elements, split);
  const auto piece_at = [&](int64_t index) {
    return RowPiece(pass.problem, split.rows, kFullPack<typename E::Value>, index);
  };
  tile.fetch_from(Extent::of(piece_at(blockIdx.x)), 0);

#pragma unroll 1
  for (int64_t index = blockIdx.x; index < pieces; index += gridDim.x) {
    const RowPiece piece = piece_at(index);
    const Extent now = Extent::of(piece);
    const Extent next =
        index + gridDim.x < pieces ? Extent::of(piece_at(index + gridDim.x)) : Extent{};
    // A block has a warp at least, which is more threads than a run has strays.
    const bool has_stray = piece.owns_strays && threadIdx.x < piece.run.strays();
    const int stray = static_cast<int>(piece.run.stray(threadIdx.x) - now.begin);

    Tally<float, 1> tally{{pass.prior(piece.cell)}};
    typename E::Pass::Total total{};
    if (has_stray) total = total_of_stray(elements, tally.lane[0], now.begin + stray);
    cuda::wait_for_copies();
    tile.prefetch(next, split.prefetch_size);
    tile.reduce(now, tally);
    total = merge(total, tally.template total<decltype(total)>(0));

    const Coefficients<float> coefficients = agree(pass, split, total, piece.cell, index, pieces);
    tile.apply_and_refill(now, coefficients, next);
    if (has_stray) apply_to_stray(elements, coefficients, now.begin + stray);
  }
}

}  // namespace ridgeline::norm
