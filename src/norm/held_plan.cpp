#include "norm/held_plan.h"

#include <bit>
#include <numeric>

#include "cuda/grid.h"

namespace ridgeline::norm {
namespace {

struct HeldPlanner {
  const Problem& problem;
  Stages stages;
  const Gpu& gpu;
  const Tuning& tuning;
  int most_shares;
  int pack = kPackBytes / element_bytes(problem.dtype);
  int streams = stages.backward ? 2 : 1;

  /// Of what both stages read.
  int64_t slab_bytes() const {
    return problem.slab_size() * element_bytes(problem.dtype) * streams;
  }
  int64_t bytes() const { return problem.slabs * slab_bytes(); }
  int64_t shared_bytes() const { return int64_t{gpu.multiprocessors} * gpu.shared_bytes; }
  /// L2 keeps much of its data twice, once for each half of the chip.
  int64_t chip_bytes() const { return shared_bytes() + gpu.l2_bytes / 2; }

  bool pays() const { return bytes() >> 10 >= tuning.held_min_kilobytes; }

  // Each round has a pause for its exchange, and a block can move only so much on its own.
  bool keeps_memory_busy(const HeldSplit& split) const {
    return 2 * split.blocks() >= gpu.multiprocessors &&
           (split.teams == split.panels || split.steps >= tuning.held_min_steps);
  }

  // A round is as many slabs as fit on the chip, and at least one. Rounds are of one size.
  HeldSplit with_width(int tile_packs) const {
    const int64_t tiles = problem.width / (tile_packs * pack);
    if (tiles > gpu.multiprocessors) return {.shares = 0};
    const int64_t fitting = chip_bytes() * tuning.held_round_percent / 100 / slab_bytes();
    const int64_t most = std::clamp<int64_t>(fitting, 1, gpu.multiprocessors / tiles);
    const int64_t teams = tiles * ceil_div(problem.slabs, ceil_div(problem.slabs, most));
    const int tile_rows = kHeldThreads / tile_packs;
    const int64_t shares = std::min(
        {gpu.multiprocessors / teams, ceil_div(problem.repeats, tile_rows), int64_t{most_shares}});
    return {.tile_packs = tile_packs,
            .tile_rows = tile_rows,
            .tiles = tiles,
            .teams = teams,
            .panels = problem.slabs * tiles,
            .shares = static_cast<int>(shares)};
  }

  // The narrowest tile from the tuned width on, unless a wider one keeps many more blocks busy.
  HeldSplit choose_width() const {
    const int64_t period = problem.width / pack;
    const int64_t unit = std::lcm(int64_t{problem.group_size}, pack) / pack;
    const int64_t wanted = int64_t{tuning.held_width} * (bytes() > shared_bytes() ? 2 : 1);
    const int64_t least = std::min<int64_t>(round_up(wanted, unit), period);
    HeldSplit best{.shares = 0};
    for (int64_t packs = least; packs <= std::min<int64_t>(period, kHeldThreads / pack);
         packs += unit) {
      if (period % packs != 0) continue;
      const HeldSplit split = with_width(static_cast<int>(packs));
      if (split.blocks() * 10 > best.blocks() * 11) best = split;
    }
    return best;
  }

  void lay_out(HeldSplit& split) const {
    const int columns = split.tile_packs * pack;
    const int64_t packs = ceil_div(problem.repeats, int64_t{split.tile_rows} * split.shares);
    split.steps = static_cast<int>(ceil_div(packs * streams, kStepPacks));
    split.coefficient_bytes = coefficient_fields(stages.backward) * int{sizeof(float)} * columns;
    const int others =
        split.coefficient_bytes + (problem.group_size > 1 ? columns * kPackBytes : 0);
    const int slots = (gpu.shared_bytes - kDriverSharedBytes - others) / kSlotBytes;
    split.held_slots = std::min(slots - kRingSlots, tuning.held_slots);
    split.shared_bytes = (kRingSlots + split.held_slots) * kSlotBytes + others;

    split.owned_columns = static_cast<int>(ceil_div(columns, split.shares));
    split.owner_lanes =
        static_cast<int>(std::min({std::bit_floor<unsigned>(kHeldThreads / split.owned_columns),
                                   std::bit_ceil<unsigned>(split.shares), unsigned{cuda::kWarp}}));
  }
};

}  // namespace

std::optional<HeldSplit> plan_held(const Problem& problem, Stages stages, const Gpu& gpu,
                                   const Tuning& tuning, int most_shares) {
  const HeldPlanner planner{problem, stages, gpu, tuning, most_shares};
  const bool channels_last =
      problem.run == 1 && !problem.channel_major && problem.width % planner.pack == 0;
  if (!channels_last || !gpu.cooperative || !gpu.has_ampere_instructions()) return {};
  const bool forced = tuning.forced == Strategy::held;
  if (!forced && !planner.pays()) return {};
  HeldSplit split = planner.choose_width();
  if (problem.repeats > int64_t{kMaxPacksPerThread} * split.tile_rows * split.shares) return {};
  planner.lay_out(split);
  if (!forced && !planner.keeps_memory_busy(split)) return {};
  // Parked steps must have left the ring before the first that streams through it is fetched.
  return split.held_slots >= kRingSlots ? std::optional(split) : std::nullopt;
}

}  // namespace ridgeline::norm
