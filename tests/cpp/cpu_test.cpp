// The choice of instruction set, the default threads, and the schedule of stages.
#include <gtest/gtest.h>

#ifdef _OPENMP
#include <omp.h>
#endif

#include <mutex>
#include <set>
#include <thread>

#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "cpu/stages.h"

namespace ridgeline::cpu {
namespace {

TEST(Isa, IsTheOneThatThisRunIsFor) {
  const char* expected = std::getenv("EXPECTED_ISA");
  if (expected == nullptr) GTEST_SKIP() << "ctest sets EXPECTED_ISA";
  EXPECT_STREQ(name_of(chosen_isa()), expected);
}

#ifdef _OPENMP
TEST(DefaultThreads, AreOpenMPsAndDoNotNest) {
  const int before = omp_get_max_threads();
  omp_set_num_threads(3);
  std::mutex mutex;
  std::set<std::thread::id> workers;
  std::vector<int> visits(100);
  for_each_task(nullptr, std::ssize(visits), 1 << 20, [&](int64_t i) {
    const std::scoped_lock lock(mutex);
    workers.insert(std::this_thread::get_id());
    visits[i] += or_default(nullptr).size();
  });
  omp_set_num_threads(before);
  EXPECT_EQ(workers.size(), 3);
  EXPECT_EQ(visits, std::vector(100, 1));
}
#endif

// Runs its ranges from the last to the first, and keeps count of how evenly they were dealt.
struct PretendedThreads final : ThreadPool {
  explicit PretendedThreads(int threads) : threads(threads) {}
  int size() const override { return threads; }

  void parallel_for(int64_t count, int64_t /*grain*/, const Body& body) override {
    for (int i = threads; i > 0; --i) body(count * (i - 1) / threads, count * i / threads);
    busy += count;
    offered += round_up(count, threads);
  }

  int threads;
  int64_t busy = 0, offered = 0;
};

TEST(Stages, RunInOrderKeepAllThreadsBusyAndStayInTheCache) {
  constexpr int64_t kTaskBytes = 1 << 16;
  for (const int threads : {1, 2, 7, 16}) {
    for (const int64_t units : {1, 3, 17, 256}) {
      for (const int64_t tasks : {16, 320}) {
        SCOPED_TRACE(testing::Message() << threads << " " << units << " " << tasks);
        std::vector<int64_t> done(units);
        int64_t open = 0;
        int64_t most_open = 0;
        const auto stage = [&](int64_t before, int64_t count) {
          return Stage{count, kTaskBytes, [&, before, count](int64_t begin, int64_t end) {
                         for (int64_t i = begin; i < end; ++i) {
                           const int64_t seen = done[i / count]++;
                           ASSERT_TRUE(seen >= before && seen < before + count);
                           open += (seen == 0) - (seen == 2 * tasks);
                           most_open = std::max(most_open, open);
                         }
                       }};
        };
        PretendedThreads pool(threads);
        run_stages(&pool, units, tasks * kTaskBytes,
                   {stage(0, tasks), stage(0, 0), stage(tasks, 1), stage(tasks + 1, tasks)});
        EXPECT_EQ(done, std::vector(units, 2 * tasks + 1));
        EXPECT_GE(pool.busy * 4, pool.offered * 3 - 4 * threads);
        EXPECT_LE((most_open - 1) * tasks * kTaskBytes, threads << 20);
      }
    }
  }
}

}  // namespace
}  // namespace ridgeline::cpu
