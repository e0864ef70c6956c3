#include "norm/plan.h"

#include <bit>
#include <numeric>
#include <optional>

#include "core/text.h"
#include "norm/held_plan.h"

namespace ridgeline::norm {
namespace {

constexpr int kWarp = 32;
constexpr int kLinePacks = 128 / kPackBytes;

int power_of_two_within(int64_t wanted, int least, int most) {
  return static_cast<int>(std::bit_floor<std::uint64_t>(std::clamp<int64_t>(wanted, least, most)));
}

struct Planner {
  const Problem& problem;
  const Gpu& gpu;
  const Tuning& tuning;
  Stages stages;
  int pack;

  int64_t run_packs() const { return std::max<int64_t>(problem.run / pack, 1); }
  int64_t wave() const {
    return int64_t{gpu.multiprocessors} * blocks_per_multiprocessor(stages.backward, gpu.target);
  }
  bool forces(Strategy strategy) const { return tuning.forced == strategy; }

  bool prefers_columns() const {
    if (forces(Strategy::columns) || forces(Strategy::tile) || forces(Strategy::held)) return true;
    if (tuning.forced) return false;
    // Each column has a partial result, which only enough repeats pay for.
    const bool short_runs = problem.run * element_bytes(problem.dtype) < tuning.short_run_bytes;
    return problem.run == 1 || (short_runs && problem.repeats >= 16);
  }

  // Equal pieces of whole cache lines.
  RowSplit cut_runs(int lanes, int64_t most_packs) const {
    const int64_t even = ceil_div(run_packs(), ceil_div(run_packs(), most_packs));
    const int64_t packs = round_up(even, kLinePacks);
    return {lanes, ceil_div(run_packs(), packs), packs * pack};
  }

  int row_lanes() const { return power_of_two_within(2 * run_packs() / kBatch, 2, kWarp); }

  RowSplit rows(int packs_per_thread) const {
    const int lanes = row_lanes();
    // A small tensor is spread thinner, to fill the card.
    const int64_t to_fill = ceil_div(problem.size() / pack, wave() * kThreads);
    return cut_runs(lanes,
                    lanes * std::min<int64_t>(packs_per_thread, round_up(to_fill + 1, kBatch)));
  }

  int fold() const { return pack / static_cast<int>(std::gcd(int64_t{problem.width}, pack)); }
  int64_t period() const { return problem.width * fold() / pack; }

  ColumnSplit whole_columns(int64_t tile_packs) const {
    const int tile_rows = static_cast<int>(kThreads / tile_packs);
    return {
        .period = period(),
        .fold = fold(),
        .tile_packs = tile_packs,
        .tile_rows = tile_rows,
        .tiles = ceil_div(period(), tile_packs),
        .shares = 1,
        .share_batches = ceil_div(ceil_div(problem.repeats, fold()), int64_t{tile_rows} * kBatch)};
  }

  // The widest tile that leaves no ragged last one, but at least a cache line.
  ColumnSplit tiled_columns(int widest) const {
    if (period() <= widest) return whole_columns(period());
    while (widest / 2 >= kLinePacks && period() % widest != 0) widest /= 2;
    return whole_columns(widest);
  }

  static ColumnSplit shared_out(ColumnSplit split, int64_t batches) {
    split.shares = ceil_div(split.share_batches, batches);
    split.share_batches = batches;
    return split;
  }

  ColumnSplit reduce_columns() const {
    const ColumnSplit split = tiled_columns(tuning.column_reduce_width);
    // Whole waves of blocks, as few as accuracy allows.
    const int64_t per_wave = std::max<int64_t>(wave() / split.blocks(problem), 1);
    const int64_t least = ceil_div(split.share_batches, kMaxPacksPerThread / kBatch);
    const int64_t shares = round_up(least, per_wave);
    return shared_out(split, ceil_div(split.share_batches, shares));
  }

  ColumnSplit apply_columns() const {
    const ColumnSplit split = tiled_columns(tuning.column_apply_width);
    const int64_t to_fill = ceil_div(split.share_batches * split.blocks(problem), wave());
    // Short blocks keep memory busiest, but their start-up shows where there are few waves of them.
    const bool brief = to_fill <= tuning.column_brief_waves;
    return shared_out(split, std::min<int64_t>(brief ? tuning.column_apply_batches : 1, to_fill));
  }

  // One block for all rows of some whole statistics.
  std::optional<ColumnSplit> tile() const {
    const int64_t columns = problem.group_size * problem.run;
    const bool adjacent = problem.group_size == 1 ||
                          (!problem.channel_major && problem.slots % problem.group_size == 0);
    const int64_t unit = std::lcm(columns, pack) / pack;
    if (fold() > 1 || !adjacent || columns > kMaxTileStatistic || unit > kMaxTilePacks) return {};

    // From a cache line down to a sector, until every multiprocessor has a block.
    ColumnSplit split;
    for (int packs = kLinePacks; packs >= 2; packs /= 2) {
      split = whole_columns(std::min(round_up(packs, unit), period()));
      if (split.blocks(problem) >= gpu.multiprocessors) break;
    }
    const int64_t limit =
        forces(Strategy::tile) ? kMaxPacksPerThread / kBatch : tuning.tile_batches;
    if (split.share_batches > limit) return {};
    return split;
  }

  // One block for each statistic, with its runs cut so that all lanes have a piece.
  std::optional<RowSplit> block() const {
    if (problem.run < pack || (tuning.forced && !forces(Strategy::block))) return {};
    const int lanes = row_lanes(), at_once = kThreads / lanes;
    const int64_t runs = problem.group_size * problem.repeats;
    const int64_t packs = ceil_div(run_packs(), ceil_div(at_once, runs));
    const RowSplit split = cut_runs(lanes, std::min<int64_t>(packs, lanes * kMaxPacksPerThread));
    const int64_t batches = ceil_div(problem.statistics(), wave()) *
                            ceil_div(runs * split.pieces, at_once) *
                            ceil_div(split.piece_size / pack, lanes * kBatch);
    return tuning.forced || batches <= tuning.block_batches ? std::optional(split) : std::nullopt;
  }

  // Finishing, like a block for a short run, pays only while it saves launches on a small tensor.
  bool has_few_statistics() const { return problem.statistics() <= 4 * wave(); }

  ResidentSplit resident_pieces(int most_bytes) const {
    const int window_bytes = stages.mask_block != 0 ? sizeof(Validity::Window) : 0;
    const int pack_bytes = kPackBytes * (stages.backward ? 2 : 1) + window_bytes;
    ResidentSplit split{
        .rows = cut_runs(0, std::max(most_bytes / pack_bytes / kLinePacks, 1) * kLinePacks)};
    split.tile_bytes = static_cast<int>(split.rows.piece_size / pack * pack_bytes);
    split.team = problem.group_size * split.rows.parts(problem);
    return split;
  }

  std::optional<ResidentSplit> resident() const {
    if (forces(Strategy::block)) return {};
    ResidentSplit split = resident_pieces(tuning.resident_run_bytes);
    if (split.team > 1) return pipeline();
    split.rows.lanes =
        power_of_two_within(split.tile_bytes / tuning.resident_thread_bytes, kWarp, kThreads);
    split.blocks = problem.statistics();
    const bool pays = split.tile_bytes >= tuning.resident_min_bytes || has_few_statistics();
    return pays || forces(Strategy::resident) ? std::optional(split) : std::nullopt;
  }

  std::optional<ResidentSplit> pipeline() const {
    constexpr int kReservedBytes = kDriverSharedBytes + kPipelineStateBytes;
    // A mask's windows must not halve a backward piece, and its instructions need more threads.
    const bool masked = stages.mask_block != 0;
    ResidentSplit split = resident_pieces(tuning.pipeline_tile_bytes / 8 * (masked ? 9 : 8));
    const int thread_bytes =
        masked ? ceil_div(tuning.pipeline_thread_bytes, 2) : tuning.pipeline_thread_bytes;
    const int64_t pieces = problem.statistics() * split.team;
    split.rows.lanes = power_of_two_within(split.tile_bytes / thread_bytes, kWarp, kPipelineLanes);
    split.blocks = std::min<int64_t>(gpu.multiprocessors, pieces);
    split.slots = std::min((gpu.shared_bytes - kReservedBytes) / split.tile_bytes, kMaxSlots);

    // A piece's last teammate is reduced this many steps after it. A shorter lag would deadlock.
    const int64_t reach = ceil_div(split.team - 1, split.blocks);
    const int64_t spare = split.slots - 1 - reach;
    if (!gpu.cooperative || !gpu.has_ampere_instructions() || split.team == 1 || spare < 0)
      return {};
    // The exchange has first call on the spare tiles, and loads get what is left.
    const int64_t loading =
        std::clamp<int64_t>(spare - tuning.pipeline_slack, 0, tuning.pipeline_loading);
    split.lag = split.slots - 1 - static_cast<int>(loading);
    split.prefetch_steps = (static_cast<int>(loading) + tuning.pipeline_prefetch) * tuning.hopper;

    const bool pays = split.tile_bytes >= tuning.pipeline_min_bytes &&
                      spare >= tuning.pipeline_slack &&
                      pieces >= split.blocks * tuning.pipeline_min_steps;
    return pays || forces(Strategy::resident) ? std::optional(split) : std::nullopt;
  }
};

std::string to_string(const RowSplit& split) {
  return concat(split.pieces, "x", split.piece_size, "/", split.lanes);
}

std::string to_string(const ColumnSplit& split) {
  return concat(split.tiles, "x", split.tile_packs, "/", split.shares, "x", split.share_batches);
}

}  // namespace

Plan make_plan(const Problem& problem, Stages stages, bool aligned, const Gpu& gpu,
               const Tuning& tuning) {
  Plan plan;
  plan.stages = stages;
  // Packs and the one-kernel strategies are compiled only where speed is expected.
  const bool packs = aligned && tuning.vectors != 0 && problem.dtype != DType::float64;
  plan.pack = packs ? kPackBytes / element_bytes(problem.dtype) : 1;
  plan.chained = gpu.chains_launches() && tuning.hopper != 0;
  if (problem.size() == 0) return plan;

  Planner planner{problem, gpu, tuning, stages, plan.pack};
  if (planner.prefers_columns() && stages.mask_block % plan.pack != 0) plan.pack = planner.pack = 1;
  const bool masked = stages.mask_block != 0;
  const bool fuses = stages.merge && stages.apply && plan.pack > 1 && !stages.unusual &&
                     !planner.forces(Strategy::rows) && !planner.forces(Strategy::columns);
  if (planner.prefers_columns()) {
    const auto tile =
        fuses && !masked && !planner.forces(Strategy::held) ? planner.tile() : std::nullopt;
    plan.strategy = tile ? Strategy::tile : Strategy::columns;
    plan.reduce_columns = tile ? *tile : planner.reduce_columns();
    plan.apply_columns = tile ? *tile : planner.apply_columns();
    plan.parts = plan.reduce_columns.parts(problem);
    const auto held = fuses && !tile && !planner.forces(Strategy::tile)
                          ? plan_held(problem, stages, gpu, tuning, gpu.multiprocessors)
                          : std::nullopt;
    if (held) {
      plan.strategy = Strategy::held;
      plan.held = *held;
      // The mailboxes as well, each of which may be larger than a partial result.
      plan.parts = std::max<int64_t>(plan.parts, 2 * (held->shares + 1));
    }
  } else {
    plan.reduce_rows = planner.rows(tuning.row_reduce_packs);
    plan.apply_rows = planner.rows(tuning.row_apply_packs);
    plan.parts = plan.reduce_rows.parts(problem);
    if (const auto resident = fuses ? planner.resident() : std::nullopt) {
      plan.strategy = Strategy::resident;
      plan.resident = *resident;
      // A mailbox per piece as well.
      plan.parts = std::max(plan.parts, 2 * resident->rows.parts(problem));
    }
  }
  const bool in_stages = plan.strategy == Strategy::rows || plan.strategy == Strategy::columns;
  if (const auto block = fuses && !masked && in_stages ? planner.block() : std::nullopt) {
    plan.strategy = Strategy::block;
    plan.reduce_rows = *block;
    plan.parts = block->parts(problem);
  }
  const bool block_per_statistic = plan.strategy == Strategy::block ||
                                   (plan.strategy == Strategy::resident && plan.resident.team == 1);
  const bool has_all_terms = plan.strategy == Strategy::held
                                 ? !stages.extra_sums
                                 : block_per_statistic && planner.has_few_statistics();
  plan.finishes = stages.backward && problem.samples == 1 && has_all_terms;
  if (!stages.reduce) plan.parts = 0;
  return plan;
}

Plan leave_room(Plan plan, const Problem& problem, const Gpu& gpu, const Tuning& tuning) {
  if (plan.strategy == Strategy::held) {
    const auto held = plan_held(problem, plan.stages, gpu, tuning, plan.held.shares);
    plan.held = held.value_or(HeldSplit{});
    if (!held) plan.strategy = Strategy::columns;
  } else if (plan.strategy == Strategy::resident && plan.resident.team > 1) {
    const auto pipeline = Planner{problem, gpu, tuning, plan.stages, plan.pack}.pipeline();
    plan.resident = pipeline.value_or(ResidentSplit{});
    if (!pipeline) plan.strategy = Strategy::rows;
  }
  return plan;
}

int lanes_for_terms(int64_t terms) {
  return terms > int64_t{kWarp} * kBatch ? kThreads : power_of_two_within(terms, 1, kWarp);
}

std::string to_string(const Plan& plan) {
  const std::string head = concat(name_of(plan.strategy), " pack=", plan.pack);
  switch (plan.strategy) {
    case Strategy::rows:
      return concat(head, " reduce=", to_string(plan.reduce_rows),
                    " apply=", to_string(plan.apply_rows));
    case Strategy::columns:
      return concat(head, " reduce=", to_string(plan.reduce_columns),
                    " apply=", to_string(plan.apply_columns));
    case Strategy::tile:
      return concat(head, " tiles=", to_string(plan.reduce_columns));
    case Strategy::block:
      return concat(head, " pieces=", to_string(plan.reduce_rows));
    case Strategy::held:
      return concat(head, " tiles=", plan.held.tiles, "x", plan.held.tile_packs,
                    " teams=", plan.held.teams, "x", plan.held.shares, " steps=", plan.held.steps,
                    " blocks=", plan.held.blocks());
    default:
      return concat(head, " pieces=", to_string(plan.resident.rows), " team=", plan.resident.team,
                    " slots=", plan.resident.slots, " blocks=", plan.resident.blocks);
  }
}

}  // namespace ridgeline::norm
