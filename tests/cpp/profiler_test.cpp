#include "ridgeline/profiler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bitset>
#include <optional>
#include <random>
#include <thread>

#include "profiler/backward.h"
#include "profiler/recorder.h"

namespace ridgeline::profiler {
namespace {

constexpr std::int64_t kNapNs = 5'000'000;

void nap() { std::this_thread::sleep_for(std::chrono::nanoseconds(kNapNs)); }
void one_span() { const Span span; }

std::int64_t hits(const Profile& profile) {
  std::int64_t sum = 0;
  for (const LineStats& line : profile.stats().lines) sum += line.hits;
  return sum;
}

// What CUPTI's callback does.
void launch(std::uint32_t id) {
  for (const Seat& seat : seats()) seat.timeline->launch(id, true);
}

void finish(std::uint32_t id, std::int64_t ns) { deliver(std::vector<GpuRecord>{{id, ns}}, 0); }

TEST(Profiler, SpansAreKeyedByTheirPlaceAndNest) {
  Profile profile;
  profile.enable();
  const int outer_line = __LINE__ + 2;
  for (int i = 0; i < 2; ++i) {
    const Span outer;
    const Span inner;
    nap();
  }
  profile.disable();

  const std::vector<LineStats> lines = profile.stats().lines;
  ASSERT_EQ(lines.size(), 2);
  EXPECT_EQ(lines[0].file, __FILE__);
  EXPECT_EQ(lines[0].line, outer_line);
  EXPECT_EQ(lines[1].hits, 2);
  EXPECT_GE(lines[1].self_ns, 2 * kNapNs);
  EXPECT_EQ(lines[0].time_ns, lines[0].self_ns + lines[1].time_ns);
  EXPECT_NE(profile.dump_string().find(":" + std::to_string(outer_line)), std::string::npos);
}

void recurse(int depth) {
  const Span span;
  depth == 0 ? nap() : recurse(depth - 1);
}

TEST(Profiler, RecursionIsCountedOnce) {
  Profile profile;
  profile.enable();
  recurse(9);
  profile.disable();
  const LineStats line = profile.stats().lines.at(0);
  EXPECT_EQ(line.hits, 10);
  EXPECT_EQ(line.time_ns, line.self_ns);
}

TEST(Profiler, SectionsAddUpAndStopInAnyOrder) {
  Profile first, second;
  EXPECT_EQ(first.dump_string(), "");
  first.enable();
  first.enable();
  one_span();
  second.enable();
  one_span();
  EXPECT_THROW(first.stats(), std::runtime_error);
  first.disable();
  first.disable();
  one_span();
  one_span();
  second.disable();
  EXPECT_FALSE(any_enabled);
  one_span();
  EXPECT_EQ(hits(first), 2);
  EXPECT_EQ(hits(second), 3);

  first.enable();
  one_span();
  first.disable();
  EXPECT_EQ(hits(first), 3);
}

TEST(Profiler, ASpanMayOutliveItsSectionAndItsProfile) {
  std::optional<Profile> profile(std::in_place);
  profile->enable();
  const Span span;
  profile->disable();
  const std::int64_t ns = profile->stats().lines.at(0).time_ns;
  nap();
  profile->enable();
  profile->disable();
  EXPECT_EQ(profile->stats().lines.at(0).time_ns, ns);
  profile->enable();
  profile.reset();
  EXPECT_FALSE(any_enabled);
}

TEST(Profiler, GpuTimeGoesToTheInnermostSpanEvenAfterDisable) {
  Profile profile;
  profile.enable();
  launch(0xfffffffe);
  {
    const Span outer;
    launch(0xffffffff);
    const Span inner;
    launch(1);  // the ids have wrapped
    launch(2);
  }
  profile.disable();
  finish(1, 300);
  finish(1, 4000);  // a graph has many kernels
  finish(0xffffffff, 20);
  finish(0xfffffffe, 1);
  deliver({}, 7);

  const ProfileStats stats = profile.stats();
  EXPECT_EQ(stats.lines.at(0).gpu_ns, 20);
  EXPECT_EQ(stats.lines.at(1).gpu_ns, 4300);
  EXPECT_EQ(stats.gpu_ns_without_line, 1);
  const std::string text = profile.dump_string();
  EXPECT_NE(text.find("dropped 7 records"), std::string::npos);
  EXPECT_NE(text.find("1 launches left no record"), std::string::npos);
}

TEST(Profiler, BackwardWorkOnAnotherThreadGoesToTheForwardLine) {
  Recorder recorder;
  recorder.enable();
  const Place first{recorder.sites().find("model.py", 1, "forward"), 1};
  const Place second{recorder.sites().find("model.py", 2, "forward"), 2};
  Origins origins;
  origins.note(10, 12, first);
  origins.note(12, 13, second);
  const std::vector<Place> places = origins.find(std::vector<std::uint64_t>{12, 10, 13});
  EXPECT_EQ(places, (std::vector{second, first, Place{}}));

  auto pass = std::make_shared<BackwardPass>(*recorder.timeline());
  std::jthread([&] {
    pass->reach(*recorder.timeline(), second);
    nap();
    pass->reach(*recorder.timeline(), first);
    launch(5);
  }).join();
  pass->end(*recorder.timeline());
  pass.reset();
  finish(5, 100);
  recorder.disable();

  const Summary found = recorder.summary();
  EXPECT_EQ(found.lines.at(0).backward_gpu_ns, 100);
  EXPECT_EQ(found.lines.at(0).gpu_ns, 0);
  EXPECT_GE(found.lines.at(1).backward_ns, kNapNs);
  EXPECT_EQ(found.layers.at(1).backward_gpu_ns, 100);
  EXPECT_EQ(found.layers.at(2).backward_ns, found.lines.at(1).backward_ns);
  EXPECT_EQ(found.times.gpu_ns[static_cast<int>(Phase::backward)], 100);
}

TEST(Profiler, LateGpuTimeGoesToTheStepThatLaunchedIt) {
  Recorder recorder;
  recorder.enable();
  for (std::uint32_t step = 0; step < 4; ++step) {
    const Span span;
    launch(step);
    if (step == 3) break;  // the last one does not end
    recorder.end_step();
    if (step == 0) recorder.restart(Period::all);
    if (step <= 1) recorder.restart(Period::steady);
  }
  recorder.disable();
  for (const std::uint32_t step : {3, 0, 2, 1}) finish(step, 1 << step);
  EXPECT_EQ(recorder.summary(Period::all).lines.at(0).gpu_ns, 2 + 4 + 8);
  EXPECT_EQ(recorder.summary(Period::steady).lines.at(0).gpu_ns, 4);
}

TEST(Profiler, TheGpuIsIdleWhereNoKernelOverlapsTheHost) {
  constexpr int kSlots = 200, kData = static_cast<int>(Phase::data);
  for (int seed = 0; seed < 5; ++seed) {
    std::mt19937 random(seed);
    StepClock clock;
    clock.start();
    clock.enter(Phase::data);
    const std::int64_t origin = now_ns();
    nap();
    clock.stop();
    const std::int64_t host_ns = clock.read(Period::all).idle_ns[kData];

    std::bitset<kSlots> busy;
    for (int kernel = 0; kernel < 30; ++kernel) {
      const int start = random() % (kSlots - 12), end = start + random() % 12;
      for (auto slot = start; slot < end; ++slot) busy.set(slot);
      clock.add_gpu_work({origin + start, origin + end, 0, Phase::forward});
    }
    clock.add_gpu_work({now_ns(), now_ns() + 1000, 0, Phase::optimiser});  // the host had run ahead
    const StepTimes times = clock.read(Period::all);
    EXPECT_EQ(times.gpu_ns[static_cast<int>(Phase::forward)], busy.count());
    EXPECT_EQ(times.idle_ns[kData], host_ns - busy.count());
  }
}

TEST(Profiler, ALineHasItsWaitsAndThePeakOfThoseInside) {
  Profile profile;
  profile.enable();
  Timeline& timeline = *seats().front().timeline;
  {
    const Span outer;
    timeline.note_memory(10);
    const Span inner;
    timeline.note_memory(30);
    timeline.note_memory(20);
    timeline.add_wait(7);
  }
  one_span();
  profile.disable();
  std::vector<std::pair<std::int64_t, std::int64_t>> found;
  for (const LineStats& line : profile.stats().lines)
    found.emplace_back(line.wait_ns, line.peak_bytes);
  EXPECT_EQ(found, (decltype(found){{0, 0}, {0, 30}, {7, 30}}));
}

TEST(Profiler, ThreadsAreCountedExactlyWhileOtherProfilesComeAndGo) {
  constexpr int kWaves = 3, kThreads = 4, kSpans = 2000;
  Profile steady;
  steady.enable();
  std::atomic<std::uint32_t> next_id = 1;
  const auto work = [&] {
    for (int i = 0; i < kSpans; ++i) {
      const Span span;
      const std::uint32_t id = next_id++;
      launch(id);
      finish(id, 2);
    }
  };
  {
    const std::jthread restless([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        Profile other;
        other.enable();
        std::this_thread::yield();
        other.disable();
        EXPECT_LE(other.stats().lines.size(), 1);
      }
    });
    for (int wave = 0; wave < kWaves; ++wave) {
      std::vector<std::jthread> threads(kThreads);
      std::ranges::generate(threads, [&] { return std::jthread(work); });
    }
  }
  steady.disable();
  EXPECT_EQ(hits(steady), kWaves * kThreads * kSpans);
  EXPECT_EQ(steady.stats().lines.at(0).gpu_ns, 2 * kWaves * kThreads * kSpans);
}

}  // namespace
}  // namespace ridgeline::profiler
