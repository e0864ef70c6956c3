// Plans are pure functions, so all of this runs without a GPU.
#include "norm/plan.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <random>

namespace ridgeline::norm {
namespace {

Gpu h100() { return {"H100", 90, 90, 132, 228 * 1024, true, true, 50 << 20}; }
Gpu a10() { return {"A10", 86, 80, 72, 100 * 1024, true}; }
Gpu t4() { return {"T4", 75, 75, 40, 64 * 1024, true}; }

constexpr Stages kForward{.reduce = true, .merge = true, .apply = true};
constexpr Stages kBackward{.backward = true, .reduce = true, .merge = true, .apply = true};

Problem problem_of(NormKind kind, const Dims& sizes, const AxisOrder& order, int64_t groups = 1) {
  const ConstTensorView input{nullptr, DType::float16, sizes, dense_strides(sizes, order)};
  return describe(input, {.kind = kind, .num_groups = groups}).problem;
}

Strategy strategy_of(const Problem& problem, const Gpu& gpu = h100(), bool aligned = true) {
  return make_plan(problem, kBackward, aligned, gpu, {}).strategy;
}

TEST(Problem, LayoutsCollapse) {
  const auto form = [](NormKind kind, const AxisOrder& order) {
    const Problem p = problem_of(kind, {2, 3, 5, 7}, order);
    return Dims{p.slabs, p.repeats, p.slots, p.run};
  };
  EXPECT_EQ(form(NormKind::instance, {0, 1, 2, 3}), (Dims{1, 1, 6, 35}));
  EXPECT_EQ(form(NormKind::instance, {0, 3, 2, 1}), (Dims{2, 35, 3, 1}));
  EXPECT_EQ(form(NormKind::instance, {1, 2, 3, 0}), (Dims{3, 35, 2, 1}));
  EXPECT_EQ(form(NormKind::batch, {0, 1, 2, 3}), (Dims{1, 2, 3, 35}));
  EXPECT_EQ(form(NormKind::batch, {0, 2, 3, 1}), (Dims{1, 70, 3, 1}));
  EXPECT_EQ(form(NormKind::batch, {1, 2, 3, 0}), (Dims{1, 1, 3, 70}));
}

TEST(Plan, StrategyFollowsLayoutSizeAndCard) {
  const Problem volume = problem_of(NormKind::instance, {2, 32, 1 << 21}, {0, 1, 2});
  EXPECT_EQ(strategy_of(volume), Strategy::resident);
  EXPECT_EQ(strategy_of(volume, a10()), Strategy::rows);
  EXPECT_EQ(strategy_of(volume, h100(), false), Strategy::rows);
  Gpu uncooperative = h100();
  uncooperative.cooperative = false;
  EXPECT_EQ(strategy_of(volume, uncooperative), Strategy::rows);

  const auto instance = NormKind::instance;
  EXPECT_EQ(strategy_of(problem_of(instance, {2, 32, 1 << 23}, {0, 2, 1})), Strategy::columns);
  const Problem fitting = problem_of(instance, {2, 64, 1 << 18}, {0, 2, 1});
  EXPECT_EQ(strategy_of(fitting), Strategy::held);
  EXPECT_EQ(strategy_of(fitting, uncooperative), Strategy::columns);
  EXPECT_EQ(strategy_of(fitting, a10()), Strategy::columns);
  EXPECT_EQ(strategy_of(problem_of(instance, {2, 320, 512}, {0, 2, 1})), Strategy::tile);
  EXPECT_EQ(strategy_of(problem_of(NormKind::batch, {256, 2048, 49}, {0, 1, 2})),
            Strategy::columns);
}

TEST(Plan, BackwardOfOneSmallSampleTakesOneLaunch) {
  const auto finishes = [](const Dims& sizes, Stages stages) {
    const Problem problem = problem_of(NormKind::instance, sizes, {0, 1, 2});
    return make_plan(problem, stages, true, h100(), {}).finishes;
  };
  EXPECT_TRUE(finishes({1, 64, 784}, kBackward));
  EXPECT_FALSE(finishes({1, 64, 784}, kForward));
  EXPECT_FALSE(finishes({2, 64, 784}, kBackward));
  EXPECT_FALSE(finishes({1, 64, 1 << 21}, kBackward));
}

TEST(Plan, SmallChannelsFirstBatchNormTakesOneLaunchEachWay) {
  for (const Dims& sizes : {Dims{4, 64, 64}, Dims{2, 64, 56 * 56}, Dims{16, 256, 196}}) {
    const Problem problem = problem_of(NormKind::batch, sizes, {0, 1, 2});
    EXPECT_EQ(make_plan(problem, kForward, true, h100(), {}).strategy, Strategy::block);
    const Plan backward = make_plan(problem, kBackward, true, h100(), {});
    EXPECT_EQ(backward.strategy, Strategy::block);
    EXPECT_TRUE(backward.finishes);
  }
  // Here three kernels that fill the card are faster.
  const Problem longer = problem_of(NormKind::batch, {8, 64, 56 * 56}, {0, 1, 2});
  EXPECT_EQ(make_plan(longer, kForward, true, h100(), {}).strategy, Strategy::rows);
}

TEST(Plan, OddSizesKeepFullPacks) {
  for (const AxisOrder& order : {AxisOrder{0, 1, 2}, AxisOrder{0, 2, 1}}) {
    const Problem problem = problem_of(NormKind::instance, {5, 3, 24001}, order);
    EXPECT_EQ(make_plan(problem, kForward, true, h100(), {}).pack, 8);
  }
}

void expect_covers(const Problem& problem, const Plan& plan, const RowSplit& split) {
  EXPECT_GE(split.pieces * split.piece_size, problem.run / plan.pack * plan.pack);
  EXPECT_EQ(split.piece_size % plan.pack, 0);
}

void expect_covers(const Problem& problem, const Plan& plan, const ColumnSplit& split) {
  EXPECT_EQ(split.period * plan.pack, problem.width * split.fold);
  EXPECT_GE(split.tiles * split.tile_packs, split.period);
  EXPECT_LE(split.tile_packs, kMaxTilePacks);
  EXPECT_LE(split.tile_packs * split.tile_rows, kThreads);
  const int64_t rows = split.shares * split.share_batches * split.tile_rows;
  EXPECT_GE(rows * kBatch * split.fold, problem.repeats);
}

void expect_covers(const Problem& problem, const Plan& plan, const HeldSplit& split,
                   const Gpu& gpu) {
  const int64_t columns = int64_t{split.tile_packs} * plan.pack;
  EXPECT_EQ(split.panels * columns, problem.cells());
  EXPECT_EQ(columns % problem.group_size, 0);
  EXPECT_LE(split.teams, split.panels);
  EXPECT_GE(int64_t{split.steps} * kStepPacks * split.tile_rows * split.shares,
            problem.repeats * (plan.stages.backward ? 2 : 1));
  EXPECT_GE(split.owned_columns * split.shares, columns);
  EXPECT_LE(split.owned_columns * split.owner_lanes, kHeldThreads);
  EXPECT_LE(split.blocks(), gpu.multiprocessors);
  EXPECT_LE(split.shared_bytes + 1024, gpu.shared_bytes);
  const int64_t part_bytes = plan.stages.numbers() * sizeof(float);
  const int64_t mailbox_bytes = plan.stages.backward ? part_bytes : kPackBytes;
  EXPECT_LE((split.shares + 1 + plan.stages.backward) * mailbox_bytes, plan.parts * part_bytes);
}

TEST(Plan, AlwaysCoversTheTensorAndFitsTheCard) {
  std::mt19937 random(0);
  const auto size = [&](unsigned bits) {
    return static_cast<int64_t>(1 + random() % (2U << random() % bits));
  };
  const AxisOrder orders[] = {{0, 1, 2}, {0, 2, 1}, {1, 2, 0}};
  const char* tunings[] = {"", "rows", "columns", "resident", "tile", "block", "held", "vectors=0"};
  for (int i = 0; i < 20000 && !HasFailure(); ++i) {
    const int64_t groups = size(5);
    const Problem problem =
        problem_of(static_cast<NormKind>(random() % 3), {size(8), groups * size(6), size(22)},
                   orders[i % 3], groups);
    const Gpu card = std::array{h100(), a10(), t4()}.at(random() % 3);
    const Gpu gpu = with_multiprocessors(
        card, card.multiprocessors - random() % 2 * random() % card.multiprocessors);
    const Tuning tuning = parse_tuning(tunings[random() % std::size(tunings)]);
    const Stages stages = random() % 2 == 0 ? kForward : kBackward;
    const Plan plan =
        leave_room(make_plan(problem, stages, true, card, tuning), problem, gpu, tuning);
    SCOPED_TRACE(to_string(plan));
    if (plan.strategy == Strategy::held) expect_covers(problem, plan, plan.held, gpu);
    if (plan.strategy == Strategy::columns || plan.strategy == Strategy::tile ||
        plan.strategy == Strategy::held) {
      expect_covers(problem, plan, plan.reduce_columns);
      expect_covers(problem, plan, plan.apply_columns);
      continue;
    }
    expect_covers(problem, plan, plan.reduce_rows);
    if (plan.strategy == Strategy::block) continue;
    expect_covers(problem, plan, plan.apply_rows);
    if (plan.strategy != Strategy::resident) continue;
    const ResidentSplit& split = plan.resident;
    expect_covers(problem, plan, split.rows);
    EXPECT_LE(split.tile_bytes, kMaxResidentBytes);
    if (split.team > 1) {
      EXPECT_TRUE(gpu.has_ampere_instructions());
      EXPECT_LE(split.blocks, gpu.multiprocessors);
      EXPECT_LE(split.slots, kMaxSlots);
      EXPECT_LE(split.slots * split.tile_bytes + 1024, gpu.shared_bytes);
      EXPECT_LT(split.lag, split.slots);
      EXPECT_LE(split.team - 1, split.lag * split.blocks) << "would deadlock";
    }
  }
}

TEST(Reserve, ComesFromTheContextOrElseTheEnvironment) {
  setenv("RIDGELINE_RESERVED_SMS", "16", 1);
  EXPECT_EQ(free_multiprocessors(h100(), {}), 116);
  EXPECT_EQ(free_multiprocessors(h100(), {.reserved_sms = 0}), 132);
  EXPECT_EQ(free_multiprocessors(h100(), {.reserved_sms = 1000}), 1);
  EXPECT_THROW(free_multiprocessors(h100(), {.reserved_sms = -1}), std::invalid_argument);
  for (const char* text : {"-1", "many", "1.5", "16 ", "99999999999"}) {
    setenv("RIDGELINE_RESERVED_SMS", text, 1);
    EXPECT_THROW(free_multiprocessors(h100(), {}), std::invalid_argument) << text;
  }
  setenv("RIDGELINE_RESERVED_SMS", "", 1);
  EXPECT_EQ(free_multiprocessors(h100(), {}), 132);
}

TEST(Tuning, RejectsWhatItDoesNotKnow) {
  EXPECT_EQ(parse_tuning("tile,tile_batches=7").tile_batches, 7);
  for (const char* text : {"fast", "vectors", "vectors=", "vectors=2", "vectors=1x", ","}) {
    EXPECT_THROW(parse_tuning(text), std::invalid_argument) << text;
  }
}

}  // namespace
}  // namespace ridgeline::norm
