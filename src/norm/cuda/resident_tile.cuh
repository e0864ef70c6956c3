// A piece of a run, held in shared memory. Each thread reads only the packs that it fetched, so the
// tile needs no barrier, and a pack's place can be refilled as soon as it has been used.
#pragma once

#include "norm/cuda/walk.cuh"
#include "norm/plan.h"

namespace ridgeline::norm {

/// The packs of a piece. It fits in shared memory, so positions in it are small.
struct Extent {
  int64_t begin;
  int size;

  static __device__ __forceinline__ Extent of(const RowPiece& piece) {
    return {piece.begin, static_cast<int>(piece.end - piece.begin)};
  }
};

template <class E>
class ResidentTile {
  using T = typename E::Value;
  static constexpr int V = kFullPack<T>;
  static constexpr int kPacks = kBatch / E::kStreams;
  static constexpr int kWindowsInPack = kPackBytes / sizeof(Validity::Window);

 public:
  /// Dynamic shared memory is an array of tiles, and this is number `slot`.
  __device__ __forceinline__ ResidentTile(const E& elements, const RowSplit& split, int slot)
      : elements_(elements),
        capacity_(static_cast<int>(split.piece_size)),
        stride_(split.lanes * V),
        base_(slot * (E::kStreams * capacity_ + (E::kMayMask ? capacity_ / kWindowsInPack : 0))) {}

  /// Starts loading this thread's packs from position `least` on.
  __device__ __forceinline__ void fetch_from(Extent piece, int least) const {
    const int own = threadIdx.x * V;
#pragma unroll 1
    for (int at = own + ((least + stride_ - 1 - own) & -stride_); at < piece.size; at += stride_) {
      fetch(piece, at);
    }
  }

  /// This thread's share of the total. Its loads must have landed.
  __device__ __forceinline__ auto reduce(Extent piece, const Coefficients<float>& prior) const {
    Tally<float, 1> tally{{prior}};
    reduce_packs<kPacks>(elements_, walk(piece), loader<Reuse::again>(piece), tally, [] {});
    return tally.template total<typename E::Pass::Total>(0);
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
  __device__ __forceinline__ BasicWalk<int> walk(Extent piece) const {
    return {static_cast<int>(threadIdx.x) * V, piece.size, stride_, kPacks * stride_};
  }

  __device__ __forceinline__ Pack<T, V>& pack(int stream, int position) const {
    T* tiles = reinterpret_cast<T*>(cuda::dynamic_shared_memory());
    return reinterpret_cast<Pack<T, V>&>(tiles[base_ + stream * capacity_ + position]);
  }

  // With a mask, each pack's window follows the streams. Loaded at its use, it would queue behind
  // the copies of later pieces.
  __device__ __forceinline__ Validity::Window& window(int position) const {
    return reinterpret_cast<Validity::Window*>(
        &pack(E::kStreams, 0))[static_cast<unsigned>(position) / V];
  }

  __device__ __forceinline__ Validity::Place find(Extent piece, int position) const {
    return elements_.pass.valid.template find<true>(piece.begin + position);
  }

  __device__ __forceinline__ void fetch(Extent piece, int position) const {
    if constexpr (E::kMayMask)
      cuda::copy_value_async(&window(position), find(piece, position).window);
    for (int i = 0; i < E::kStreams; ++i) {
      const T* stream = static_cast<const T*>(elements_.stream(i));
      cuda::copy_async(&pack(i, position), stream + piece.begin + position);
    }
  }

  template <Reuse kReuse>
  __device__ __forceinline__ auto loader(Extent piece) const {
    return [this, piece](int position) {
      typename E::template Operands<V> operands;
      for (int i = 0; i < E::kStreams; ++i) operands.streams[i] = pack(i, position);
      if constexpr (E::kMayMask) {  // which has no residual, and so no other extras
        operands.valid = {window(position), find(piece, position).bit};
      } else {
        elements_.template load_extras<kReuse>(operands, piece.begin + position);
      }
      return operands;
    };
  }

  const E& elements_;
  int capacity_, stride_, base_;
};

/// The edge element of `piece` that lane `lane` of a warp looks after. No run has more than a warp
/// of them.
struct Edge {
  bool present;
  int64_t at;

  static __device__ __forceinline__ Edge of(const RowPiece& piece, int lane) {
    return {piece.owns_edges && lane < piece.run.edges(), piece.run.edge(lane)};
  }
};

}  // namespace ridgeline::norm
