#include "sparse/plan.h"

#include <limits>
#include <optional>
#include <tuple>

#include "core/text.h"

namespace ridgeline::sparse {
namespace {

// The cost model, in clocks of one multiprocessor. The values are fitted to rank the algorithms on
// an H100, so none is a measurement of the part that it is named after.
constexpr double kDescriptorClocks = 33;  // a wgmma takes this, and half a clock a token
constexpr double kWarpClocksPerToken = 1.2;
constexpr double kIntakeBytes = 90;      // a clock, into one multiprocessor
constexpr double kL2Bytes = 124;         // a clock and multiprocessor, when all read
constexpr double kMemoryBytes = 22;      // the same, from device memory
constexpr double kLoneMemoryBytes = 42;  // the same, when too few read to fill its bus
constexpr double kLatencyClocks = 640;   // of memory, which the pipeline must cover
constexpr double kStoreClocks = 0.0375;  // a result
constexpr double kSendClocks = 0.32;     // a partial sum
constexpr double kSplitClocks = 100;
constexpr double kSharingClocks = 3260;
constexpr double kHalvedTurn = 0.65;    // half a tile still loads all of its tokens
constexpr double kExposedShare = 0.37;  // of the times that should hide behind the longest

constexpr int kMaxWarpStages = 5;
constexpr int64_t kMaxTensorMapSide = 1 << 30;

struct Cluster {
  int splits, sharers;
};
constexpr Cluster kClusters[] = {{1, 1}, {2, 1}, {4, 1}, {1, 2}};

/// The part of a plan that the sizes have no say in. Empty if the card cannot run it.
std::optional<Plan> configure(int tile, Cluster cluster, DType dtype, const Gpu& gpu) {
  const Kernel kernel(tile, dtype);
  const bool warpgroups = kernel.engine == Engine::warpgroup;
  if (!kernel.exists() || (warpgroups && !gpu.warpgroups)) return {};
  if (cluster.splits > 1 && !kernel.can_split()) return {};
  if (cluster.sharers > 1 && (!warpgroups || kernel.tokens < 64)) return {};

  const int fixed = warpgroups ? (cluster.splits - 1) * kernel.sums_bytes() + kSignalBytes : 0;
  const auto stages_for = [&](int resident) {
    return (gpu.shared_bytes / resident - kDriverSharedBytes - fixed) / kernel.stage_bytes();
  };
  const int crowded = stages_for(kernel.resident());
  const int stages =
      std::min(crowded >= 3 ? crowded : stages_for(1), warpgroups ? kMaxStages : kMaxWarpStages);
  // Sharers wait for each other to free a stage, which takes one more to hide.
  if (stages < (warpgroups ? 2 + cluster.sharers : 2)) return {};
  return Plan{.tile = tile,
              .splits = cluster.splits,
              .sharers = cluster.sharers,
              .stages = stages,
              .shared_bytes = stages * kernel.stage_bytes() + fixed};
}

template <class Visit>
void for_each_algorithm(DType dtype, const Gpu& gpu, const Visit& visit) {
  int number = 0;
  for (int tile = 0; tile < std::ssize(kTiles); ++tile) {
    for (const Cluster cluster : kClusters) {
      std::optional<Plan> plan = configure(tile, cluster, dtype, gpu);
      if (!plan) continue;
      plan->algorithm = ++number;
      visit(*plan);
    }
  }
}

int resident_blocks(const Plan& plan, const Gpu& gpu) {
  return std::min(kTiles[plan.tile].resident(),
                  gpu.shared_bytes / (plan.shared_bytes + kDriverSharedBytes));
}

void lay_out(Plan& plan, const Sizes& sizes, const Gpu& gpu) {
  const Kernel tile(plan.tile, sizes.dtype);
  plan.row_jobs = ceil_div(sizes.rows, tile.rows() * plan.sharers);
  plan.token_jobs = ceil_div(sizes.tokens, tile.tokens);
  // The copy engine is slow at filling in zeros, so a box is no larger than the tokens need.
  const int tokens = std::min<int64_t>(sizes.tokens, tile.tokens);
  plan.box_tokens = plan.sharers == 1 ? tokens : round_up(ceil_div(tokens, 2), 8);
  // A cluster that stays loads its next job while it stores the last. Partial sums go only once.
  const bool stays = tile.engine == Engine::warpgroup && plan.splits == 1;
  const int at_once = std::max(gpu.multiprocessors * resident_blocks(plan, gpu) / plan.sharers, 1);
  plan.clusters = stays ? std::min<int64_t>(plan.jobs(), at_once) : plan.jobs();
  const int64_t last_jobs = plan.jobs() % plan.clusters;
  if (tile.can_halve() && 2 * last_jobs <= plan.clusters) plan.halved_jobs = last_jobs;
}

double estimate_clocks(const Plan& plan, const Sizes& sizes, const Gpu& gpu) {
  const Kernel kernel(plan.tile, sizes.dtype);
  const Packing packing(sizes.rows, sizes.columns, sizes.dtype);
  const int64_t blocks = plan.jobs() * plan.cluster_blocks();
  const double levels = ceil_div(packing.blocks, plan.splits * kernel.slices);
  // Clusters of four do not fit into every part of the chip.
  const int usable =
      std::max(plan.splits == 4 ? gpu.multiprocessors * 10 / 11 : gpu.multiprocessors, 1);
  const double turns = ceil_div(blocks, usable) - (plan.halved_jobs > 0 ? 1 - kHalvedTurn : 0);

  const int multiplies = sizes.dtype == DType::float32 ? 3 : 1;
  const double step =
      kernel.engine == Engine::warpgroup
          ? kernel.tokens / 2.0 + kDescriptorClocks
          : multiplies * (kernel.tokens * kWarpClocksPerToken + 2 * kDescriptorClocks);
  const double levels_in_flight =
      (plan.stages - 1) * kernel.depth * std::min<double>(turns, resident_blocks(plan, gpu));
  const double box = kernel.slices * plan.box_tokens * kernel.block.token_bytes();
  const double fetched = box + kernel.bands * kernel.block.bytes();
  const double intake = std::max((fetched + (plan.sharers - 1) * box) / kIntakeBytes,
                                 kLatencyClocks / levels_in_flight);
  const double memory = std::min(kMemoryBytes * gpu.multiprocessors, kLoneMemoryBytes * blocks);
  const double limits[] = {
      turns * levels * kernel.bands * kBlockSteps * step, turns * levels * intake,
      blocks * levels * fetched / (kL2Bytes * gpu.multiprocessors), packing.bytes() / memory};
  const double longest = std::ranges::max(limits);
  const double others = limits[0] + limits[1] + limits[2] + limits[3] - longest;
  const double ending =
      kernel.rows() * std::min<double>(kernel.tokens, sizes.tokens) * kStoreClocks +
      (plan.splits - 1) * (kSplitClocks + kernel.rows() * kernel.tokens * kSendClocks);
  return longest + kExposedShare * others + turns * ending + (plan.sharers - 1) * kSharingClocks;
}

}  // namespace

int algorithm_count(DType dtype, const Gpu& gpu) {
  int count = 0;
  for_each_algorithm(dtype, gpu, [&](const Plan& plan) { count = plan.algorithm; });
  return count;
}

Plan make_plan(const Sizes& sizes, int algorithm, const Gpu& gpu) {
  // A tensor map has neither empty nor 64-bit sides. The warp engine then stands in.
  const bool mappable =
      sizes.columns > 0 && std::max(2 * sizes.columns, sizes.tokens) <= kMaxTensorMapSide;
  Plan best;
  std::pair least{true, std::numeric_limits<double>::infinity()};
  for_each_algorithm(sizes.dtype, gpu, [&](Plan plan) {
    const bool by_warps = kTiles[plan.tile].engine == Engine::warp;
    if (!by_warps && !mappable) return;
    lay_out(plan, sizes, gpu);
    // The model ranks the algorithms of one engine. Warpgroups come first wherever they can run.
    const auto rank = plan.algorithm == algorithm
                          ? std::pair{false, -1.0}
                          : std::pair{by_warps, estimate_clocks(plan, sizes, gpu)};
    if (rank < least) std::tie(best, least) = std::pair(plan, rank);
  });
  return best;
}

std::string describe(const Plan& plan) {
  const Tile& tile = kTiles[plan.tile];
  return concat(tile.engine == Engine::warp ? "mma" : "wgmma", " alg_id=", plan.algorithm,
                " tile=", tile.rows(), "x", tile.tokens, " splits=", plan.splits,
                " sharers=", plan.sharers, " stages=", plan.stages,
                " blocks=", plan.clusters * plan.cluster_blocks());
}

}  // namespace ridgeline::sparse
