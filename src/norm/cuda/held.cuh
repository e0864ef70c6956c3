// All stages at once for channels-last, with as much of the tensor as fits kept on the chip.
//
// Each multiprocessor has one block, which holds its share of a panel's rows (held_rows.cuh).
// Between reduce and apply the team merges its totals through mailboxes, in two hops: every block
// posts a total for each column, and the block that owns the column posts their merger for all.
#pragma once

#include "cuda/grid_barrier.cuh"
#include "norm/cuda/column_coefficients.cuh"
#include "norm/cuda/column_totals.cuh"
#include "norm/cuda/held_rows.cuh"
#include "norm/cuda/mailboxes.cuh"

namespace ridgeline::norm {

/// A cell has a mailbox for each share, and one for the result.
template <class Pass>
__device__ __forceinline__ auto* mailboxes_of(const Pass& pass, const HeldSplit& split,
                                              int64_t cell) {
  return mailboxes(pass, pass.problem.cells()) + cell * (split.shares + 1);
}

/// One block's part in one panel. A thread streams one pack column, and may lead one column.
template <class E>
class HeldPanel {
  using Pass = typename E::Pass;
  using Total = typename Pass::Total;
  using Rows = HeldRows<E>;
  static constexpr int V = kFullPack<typename E::Value>;
  /// The ring lends its room to `gather`. Padding, where it fits, avoids bank conflicts.
  static constexpr int kRingBytes = kRingSlots * kSlotBytes;
  static constexpr int kPitch = std::min<int>(kHeldThreads + 1, kRingBytes / (V * sizeof(Total)));

 public:
  __device__ __forceinline__ HeldPanel(const E& elements, const HeldSplit& split, int64_t panel)
      : pass_(elements.pass),
        split_(split),
        thread_(cuda::held_thread()),
        share_(static_cast<int>(blockIdx.x / split.teams)),
        first_cell_(panel * columns()),
        helpers_(columns(), thread_),
        coefficients_(after_slots(), split.tile_packs),
        rows_(rows_of(elements, panel)) {}

  /// The mailboxes are empty once all blocks have arrived at `cleared`.
  __device__ __forceinline__ void run(cuda::GridBarrier& cleared, bool first_round, bool finishes) {
    rows_.start();
    if (!first_round) __syncthreads();  // all have read the last round's coefficients
    if (helpers_.leads()) coefficients_.set(helpers_.column(), pass_.parameters(cell()));
    Tally<float, V> tally;
    if constexpr (Pass::kBackward) spread(tally.lane);
    rows_.reduce(tally);
    if (first_round) cleared.wait();

    const Total total = merge_team(merge_block(tally));
    const Total statistic = merge_group(total);
    typename Pass::Summary summary{};
    if (helpers_.leads()) {
      summary = pass_.conclude(statistic, cell());
      const Coefficients<float> parameters = coefficients_.get(helpers_.column());
      coefficients_.set(helpers_.column(), pass_.coefficients(summary, parameters));
    }
    Coefficients<float> lanes[V];
    spread(lanes);
    // The last share is the shortest.
    if (helpers_.leads() && share_ == split_.shares - 1) record(total, summary, finishes);
    rows_.apply(lanes);
  }

 private:
  __device__ __forceinline__ int columns() const { return split_.tile_packs * V; }
  __device__ __forceinline__ int pack_column() const { return thread_ % split_.tile_packs; }
  __device__ __forceinline__ Cell cell() const {
    return pass_.problem.cell_at(first_cell_ + helpers_.column());
  }
  __device__ __forceinline__ std::byte* after_slots() const {
    return reinterpret_cast<std::byte*>(Rows::slot(kRingSlots + split_.held_slots));
  }

  __device__ __forceinline__ Rows rows_of(const E& elements, int64_t panel) const {
    const Problem& problem = pass_.problem;
    // The shares take turns by the tile's height, so the team sweeps memory from front to back.
    const int row = thread_ / split_.tile_packs;
    const int top = share_ * split_.tile_rows + row;
    const auto rows = static_cast<int>(problem.repeats);
    const int step = split_.shares * split_.tile_rows;
    const unsigned count = row < split_.tile_rows && top < rows ? (rows - top - 1) / step + 1 : 0;
    const int64_t first = panel / split_.tiles * problem.slab_size() + top * problem.width +
                          panel % split_.tiles * columns() + pack_column() * V;
    return {elements, split_, first, static_cast<unsigned>(step * problem.width), count};
  }

  __device__ __forceinline__ void spread(Coefficients<float> (&lanes)[V]) const {
    __syncthreads();
    coefficients_.get_pack(pack_column(), lanes);
  }

  // The leaders get the block's totals, and post them.
  __device__ __forceinline__ Total merge_block(const Tally<float, V>& tally) const {
    typename Rows::template Registers<kRingSlots> ring{};
    if (rows_.needs_ring()) Rows::save(ring);
    __syncthreads();
    const Total total = helpers_.gather(tally, reinterpret_cast<Total(*)[kPitch]>(Rows::slot(0)),
                                        split_.tile_packs, split_.tile_rows);
    if (helpers_.leads() && split_.shares > 1) boxes(helpers_.column())[share_].post(total);
    __syncthreads();
    if (rows_.needs_ring()) Rows::restore(ring);
    return total;
  }

  // Only the owner merges a column, so all blocks get the same bits.
  __device__ __forceinline__ Total merge_team(Total own) const {
    if (split_.shares == 1) return own;
    const int lanes = split_.owner_lanes;
    const int first = share_ * split_.owned_columns;
    const int owned = min(split_.owned_columns, columns() - first);
    if (static_cast<int>(thread_ / cuda::kWarp * cuda::kWarp) < owned * lanes) {
      const auto job = static_cast<int>(thread_ >> (__ffs(lanes) - 1));
      auto* mail = boxes(first + job);
      const Total total = cuda::Mailbox<Total>::template receive_all<4, 0>(
          mail, job < owned ? split_.shares : 0, lanes);
      if (job < owned && (thread_ & (lanes - 1)) == 0) mail[split_.shares].post(total);
    }
    return helpers_.leads() ? boxes(helpers_.column())[split_.shares].receive() : Total{};
  }

  __device__ __forceinline__ Total merge_group(Total total) const {
    if (helpers_.leads()) total = pass_.weigh(total, cell());
    const auto group = static_cast<int>(pass_.problem.group_size);
    if (group == 1) return total;
    auto* weighed = reinterpret_cast<Total*>(after_slots() + split_.coefficient_bytes);
    if (helpers_.leads()) weighed[helpers_.column()] = total;
    __syncthreads();
    return helpers_.leads() ? merge_neighbours(weighed, helpers_.column(), group) : total;
  }

  __device__ __forceinline__ void record(Total total, typename Pass::Summary summary,
                                         bool finishes) const {
    const Cell own = cell();
    const Problem& problem = pass_.problem;
    if (Pass::kFinishesLast && own.channel % problem.group_size == 0) pass_.publish(summary, own);
    if constexpr (Pass::kBackward) {
      static_cast<Total*>(pass_.partials)[problem.index_of(own)] = total;
#pragma unroll 1
      for (int64_t job = own.channel; finishes && job < pass_.finish_jobs();
           job += problem.channels) {
        pass_.finish(job, pass_.finish_term(total, own, 0));
      }
    }
  }

  __device__ __forceinline__ auto* boxes(int column) const {
    return mailboxes_of(pass_, split_, first_cell_ + column);
  }

  const Pass& pass_;
  const HeldSplit& split_;
  // Read anew for each panel, or the compiler keeps all that follows from it in registers.
  unsigned thread_;
  int share_;
  int64_t first_cell_;
  ColumnHelpers<kHeldThreads, V> helpers_;
  ColumnCoefficients<Pass, V> coefficients_;
  Rows rows_;
};

template <class Pass>
__device__ __forceinline__ void clear_mailboxes(const Pass& pass, const HeldSplit& split) {
  const auto* end = mailboxes_of(pass, split, split.shares > 1 ? pass.problem.cells() : 0);
  auto* box = mailboxes_of(pass, split, 0) + blockIdx.x * kHeldThreads + threadIdx.x;
#pragma unroll 1
  for (; box < end; box += gridDim.x * kHeldThreads) box->clear();
}

template <class E, class Pass = typename E::Pass>
__global__ void __launch_bounds__(kHeldThreads, 1)
    normalise_held(const __grid_constant__ Pass pass, const __grid_constant__ HeldSplit split,
                   bool finishes) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  cuda::allow_next_kernel();
  // The reduction hides this barrier, where clearing in a launch of its own would show.
  cuda::GridBarrier cleared;
  clear_mailboxes(pass, split);
  cleared.arrive();
  const E elements{pass};
#pragma unroll 1
  for (int64_t panel = blockIdx.x % split.teams; panel < split.panels; panel += split.teams) {
    HeldPanel<E>(elements, split, panel).run(cleared, panel < split.teams, finishes);
  }
#else
  __trap();
#endif
}

}  // namespace ridgeline::norm
