#include <gtest/gtest.h>

#include <random>
#include <set>

#include "sparse/plan.h"

namespace ridgeline::sparse {
namespace {

Gpu h100() { return {"H100", 90, 90, 132, 228 << 10, true, true}; }
Gpu a10() { return {"A10", 86, 80, 72, 100 << 10, true}; }

constexpr DType kDTypes[] = {DType::float16, DType::bfloat16, DType::float32, DType::int8,
                             DType::float8_e4m3fn};

TEST(SparsePlan, EveryAlgorithmFitsTheCardAndCoversTheResultOnce) {
  std::mt19937 random(0);
  const auto size = [&] { return 1 + static_cast<int64_t>(random() % (1 << random() % 12)); };
  for (int trial = 0; trial < 100; ++trial) {
    const Gpu gpu = trial % 2 == 0 ? h100() : a10();
    const Sizes sizes{size(), 4 * size(), size(), kDTypes[trial % 5]};
    ASSERT_GT(algorithm_count(sizes.dtype, gpu), 1);
    for (int algorithm = 1; algorithm <= algorithm_count(sizes.dtype, gpu); ++algorithm) {
      const Plan plan = make_plan(sizes, algorithm, gpu);
      const Tile& tile = kTiles[plan.tile];
      ASSERT_EQ(plan.algorithm, algorithm);
      ASSERT_LE(plan.shared_bytes, gpu.shared_bytes - 1024);
      ASSERT_TRUE(gpu.warpgroups || tile.engine == Engine::warp);
      ASSERT_GE(plan.row_jobs * plan.sharers * tile.rows(), sizes.rows);
      ASSERT_GE(plan.token_jobs * tile.tokens, sizes.tokens);
      std::set<std::pair<int64_t, int64_t>> seen;
      for (unsigned index = 0; index < plan.jobs(); ++index) {
        const Job job = job_at(plan, index);
        ASSERT_TRUE(job.row < plan.row_jobs && job.token < plan.token_jobs);
        ASSERT_TRUE(seen.emplace(job.row, job.token).second);
      }
    }
  }
}

TEST(SparsePlan, TheChoiceFillsTheChipWithHoppersInstructions) {
  for (const DType dtype : {DType::bfloat16, DType::int8, DType::float8_e4m3fn}) {
    for (const int64_t rows : {3840, 4096, 11008, 14336}) {
      for (const int64_t tokens : {1, 16, 100, 128, 1024, 8192}) {
        const Plan plan = make_plan({rows, 4096, tokens, dtype}, 0, h100());
        EXPECT_EQ(kTiles[plan.tile].engine, Engine::warpgroup) << describe(plan);
        EXPECT_GE(plan.clusters * plan.cluster_blocks(), 80) << describe(plan);
      }
    }
  }
}

TEST(SparsePlan, FewTokensFillOtherCardsToo) {
  const Gpu a100{"A100", 80, 80, 108, 164 << 10}, rtx5090{"RTX 5090", 120, 120, 170, 100 << 10};
  for (const Gpu& gpu : {a10(), a100, rtx5090}) {
    for (const DType dtype : kDTypes) {
      for (const int64_t rows : {3840, 4096, 11008, 14336}) {
        for (const int64_t tokens : {1, 8, 16}) {
          const Plan plan = make_plan({rows, 4096, tokens, dtype}, 0, gpu);
          EXPECT_GE(plan.clusters, gpu.multiprocessors * 8 / 10) << gpu.name << describe(plan);
        }
      }
    }
  }
}

TEST(SparsePlan, WhatATensorMapCannotDescribeGoesToWarps) {
  for (const Sizes& sizes :
       {Sizes{64, 0, 8, DType::int8}, Sizes{1, 16, int64_t{1} << 31, DType::int8}}) {
    EXPECT_EQ(kTiles[make_plan(sizes, 1, h100()).tile].engine, Engine::warp);
  }
}

}  // namespace
}  // namespace ridgeline::sparse
