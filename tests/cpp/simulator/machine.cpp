#include "machine.h"

#include <algorithm>
#include <deque>
#include <random>
#include <stdexcept>
#include <utility>

#include "fiber.h"

namespace ridgeline::simulator {
namespace {

constexpr int kLanes = 32;

struct Barrier {
  int arrived = 0, round = 0;

  void pass(int threads) {
    const int mine = round;
    if (++arrived == threads) {
      arrived = 0;
      ++round;
    }
    wait_until([&] { return round != mine; });
  }
};

struct Warp {
  Barrier barrier;
  std::array<WarpWords, 2> words{};  // in turn, since a lane can be one exchange ahead
  unsigned slowness = 1;
};

struct Block {
  struct alignas(1024) Page {
    std::byte bytes[1024];
  };

  std::vector<Page> shared, static_shared;
  Barrier barrier;
  int running = 0;
};

std::vector<Block::Page> poisoned(std::size_t bytes) {
  std::vector<Block::Page> pages(bytes / sizeof(Block::Page) + 1);
  std::fill_n(reinterpret_cast<unsigned char*>(pages.data()), bytes, kPoison);
  return pages;
}

struct Lane : Thread {
  const std::function<bool()>* ready = nullptr;
  std::int64_t news_seen = 0;
  bool done = false;
};

class Cluster {
 public:
  Cluster(const Launch& launch, std::int64_t first_block, const Action& kernel)
      : launch(launch),
        lanes(launch.together * launch.threads),
        warps(lanes.size() / kLanes),
        blocks(launch.together),
        kernel_(kernel) {
    for (Block& block : blocks) {
      block.shared = poisoned(launch.shared_bytes);
      block.running = launch.threads;
    }
    // In a cooperative launch, whole blocks also fall far behind.
    const int block_warps = launch.threads / kLanes;
    for (auto first = warps.begin(); first != warps.end(); first += block_warps) {
      const unsigned lag = launch.cooperative ? 1U << random() % 3 * 2 : 1;
      std::for_each_n(first, block_warps, [&](Warp& warp) { warp.slowness = lag << random() % 4; });
    }
    for (int index = 0; index < std::ssize(lanes); ++index) {
      Lane& lane = lanes[index];
      lane.rank = index / launch.threads;
      lane.thread.x = index % launch.threads;
      lane.block.x = first_block + lane.rank;
      lane.block_size.x = launch.threads;
      lane.grid_size.x = launch.blocks;
      lane.follows_previous_kernel = !launch.early;
    }
    while (fibers.size() < lanes.size()) fibers.emplace_back(serve);
  }

  void run() {
    active = this;
    while (fault == nullptr && !std::ranges::all_of(lanes, &Lane::done)) {
      bool alive = !background.empty() || !mail.empty();
      for (std::size_t index = 0; index < lanes.size() && fault == nullptr; index += kLanes) {
        alive |= run_warp(index, random() % warps[index / kLanes].slowness == 0);
      }
      land_some(background);
      news += land_some(mail);
      if (!alive && fault == nullptr) fault = "deadlock";
    }
    if (fault == nullptr && !background.empty()) fault = "the cluster ended with copies under way";
    active = nullptr;
    if (fault != nullptr) {
      fibers.clear();  // they are in the middle of the kernel
      throw std::runtime_error(fault);
    }
    for (const Action& write : mail) write();
  }

  void suspend() { switch_to(fibers[current - lanes.data()].place, scheduler_); }
  Warp& warp() { return warps[(current - lanes.data()) / kLanes]; }

  static inline Cluster* active = nullptr;
  const Launch& launch;
  std::vector<Lane> lanes;
  std::vector<Warp> warps;
  std::vector<Block> blocks;
  Barrier barrier;
  int blocks_arrived = 0;
  std::vector<Action> background, mail;
  std::int64_t news = 0;
  Lane* current = nullptr;
  const char* fault = nullptr;

 private:
  static inline std::deque<Fiber> fibers;

  static unsigned random() {
    static std::minstd_rand engine(1);
    return engine() >> 8;
  }

  // A fiber is the same lane of one cluster after another.
  static void serve() {
    while (true) {
      active->kernel_();
      active->current->done = true;
      --active->blocks[self().rank].running;
      active->suspend();
    }
  }

  /// Returns whether any lane could run.
  bool run_warp(std::size_t first, bool has_turn) {
    bool could = false;
    for (std::size_t index = first; index < first + kLanes && fault == nullptr; ++index) {
      Lane& lane = lanes[index];
      if (lane.done || (lane.ready != nullptr && !(*lane.ready)())) continue;
      could = true;
      if (!has_turn) break;
      current = &lane;
      switch_to(scheduler_, fibers[index].place);
      current = nullptr;
    }
    return could;
  }

  /// Returns whether any did.
  static bool land_some(std::vector<Action>& actions) {
    const std::size_t before = actions.size();
    for (Action& action : std::exchange(actions, {})) {
      random() % 4 == 0 ? action() : actions.push_back(std::move(action));
    }
    return actions.size() != before;
  }

  const Action& kernel_;
  Continuation scheduler_{};
};

Cluster& cluster() { return *Cluster::active; }

}  // namespace

void run_grid(const Launch& launch, const Action& kernel) {
  if (launch.blocks % launch.together != 0 || launch.threads % kLanes != 0) {
    throw std::runtime_error("bad grid");
  }
  for (std::int64_t first = 0; first < launch.blocks; first += launch.together) {
    Cluster(launch, first, kernel).run();
  }
}

Thread& self() { return *cluster().current; }

void require(bool holds, const char* fault) {
  if (holds) return;
  cluster().fault = fault;
  if (cluster().current != nullptr) cluster().suspend();
}

void wait_until(const std::function<bool()>& ready) {
  Lane& lane = *cluster().current;
  lane.ready = &ready;
  cluster().suspend();
  lane.ready = nullptr;
}

void in_background(Action action) { cluster().background.push_back(std::move(action)); }

void send(Action write) { cluster().mail.push_back(std::move(write)); }

void wait_for_news() {
  Lane& lane = *cluster().current;
  wait_until([&] { return cluster().news != lane.news_seen; });
  lane.news_seen = cluster().news;
}

void* static_shared_memory(std::size_t bytes) {
  auto& pages = cluster().blocks[self().rank].static_shared;
  if (pages.empty()) pages = poisoned(bytes);
  return pages.data();
}

std::byte* shared_memory() {
  return reinterpret_cast<std::byte*>(cluster().blocks[self().rank].shared.data());
}

std::byte* twin(int rank, const void* shared, int bytes) {
  const std::ptrdiff_t offset = static_cast<const std::byte*>(shared) - shared_memory();
  require(offset >= 0 && offset + bytes <= cluster().launch.shared_bytes, "outside shared memory");
  require(is_running(rank), "an access to a block that is not running");
  return reinterpret_cast<std::byte*>(cluster().blocks[rank].shared.data()) + offset;
}

bool is_running(int rank) {
  return rank < std::ssize(cluster().blocks) && cluster().blocks[rank].running > 0;
}

void sync_block() { cluster().blocks[self().rank].barrier.pass(self().block_size.x); }

void sync_cluster() { cluster().barrier.pass(cluster().lanes.size()); }

void arrive_in_grid() {
  require(cluster().launch.cooperative, "a grid's barrier without a cooperative launch");
  sync_block();
  if (self().thread.x == 0) ++cluster().blocks_arrived;
}

void wait_for_grid() {
  wait_until([] { return cluster().blocks_arrived == cluster().launch.blocks; });
  sync_block();
}

const WarpWords& exchange(const Words& mine) {
  Warp& warp = cluster().warp();
  WarpWords& words = warp.words[warp.barrier.round % 2];
  words[self().thread.x % kLanes] = mine;
  warp.barrier.pass(kLanes);
  return words;
}

}  // namespace ridgeline::simulator
