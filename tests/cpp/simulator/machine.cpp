#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <random>
#include <stdexcept>
#include <utility>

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

  std::vector<Page> shared;
  Barrier barrier;
  int running = 0;
};

struct Fiber : Thread {
  ucontext_t context{};
  const std::function<bool()>* ready = nullptr;
  bool done = false;
};

class Cluster {
 public:
  Cluster(std::int64_t first_block, int blocks, int threads, int shared_bytes, const Action& kernel)
      : fibers(blocks * threads),
        warps(blocks * threads / kLanes),
        blocks(blocks),
        shared_bytes(shared_bytes),
        kernel_(kernel) {
    for (Block& block : this->blocks) {
      block.shared.resize(shared_bytes / sizeof(Block::Page) + 1);
      std::fill_n(reinterpret_cast<unsigned char*>(block.shared.data()), shared_bytes, kPoison);
      block.running = threads;
    }
    for (Warp& warp : warps) warp.slowness = 1U << random() % 4;
    for (int index = 0; index < std::ssize(fibers); ++index) {
      Fiber& fiber = fibers[index];
      fiber.rank = index / threads;
      fiber.thread.x = index % threads;
      fiber.block.x = first_block + fiber.rank;
      fiber.block_size.x = threads;
      start(fiber.context, stack(index));
    }
  }

  void run() {
    active = this;
    while (fault == nullptr && !std::ranges::all_of(fibers, &Fiber::done)) {
      bool alive = !background.empty();
      for (std::size_t index = 0; index < fibers.size() && fault == nullptr; index += kLanes) {
        alive |= run_warp(index, random() % warps[index / kLanes].slowness == 0);
      }
      land_copies();
      if (!alive && fault == nullptr) fault = "deadlock";
    }
    if (fault == nullptr && !background.empty()) fault = "the cluster ended with copies under way";
    active = nullptr;
    if (fault != nullptr) throw std::runtime_error(fault);
  }

  void suspend() { swapcontext(&current->context, &scheduler_); }
  Warp& warp() { return warps[(current - fibers.data()) / kLanes]; }

  static inline Cluster* active = nullptr;
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::vector<Block> blocks;
  Barrier barrier;
  int shared_bytes;
  std::vector<Action> background;
  Fiber* current = nullptr;
  const char* fault = nullptr;

 private:
  static constexpr std::size_t kStackBytes = 64 << 10;

  static unsigned random() {
    static std::minstd_rand engine(1);
    return engine() >> 8;
  }

  static void* stack(std::size_t index) {
    static std::vector<std::unique_ptr<std::byte[]>> stacks;
    if (index == stacks.size()) stacks.push_back(std::make_unique<std::byte[]>(kStackBytes));
    return stacks[index].get();
  }

  [[gnu::noinline]] void start(ucontext_t& context, void* memory) {
    getcontext(&context);
    context.uc_stack = {.ss_sp = memory, .ss_flags = 0, .ss_size = kStackBytes};
    context.uc_link = &scheduler_;
    makecontext(&context, enter, 0);
  }

  static void enter() {
    active->kernel_();
    active->current->done = true;
    --active->blocks[self().rank].running;
  }

  /// Returns whether any lane could run.
  bool run_warp(std::size_t first, bool has_turn) {
    bool could = false;
    for (std::size_t lane = 0; lane < kLanes && fault == nullptr; ++lane) {
      Fiber& fiber = fibers[first + lane];
      if (fiber.done || (fiber.ready != nullptr && !(*fiber.ready)())) continue;
      could = true;
      if (!has_turn) break;
      current = &fiber;
      swapcontext(&scheduler_, &fiber.context);
      current = nullptr;
    }
    return could;
  }

  void land_copies() {
    for (Action& action : std::exchange(background, {})) {
      random() % 4 == 0 ? action() : background.push_back(std::move(action));
    }
  }

  const Action& kernel_;
  ucontext_t scheduler_{};
};

Cluster& cluster() { return *Cluster::active; }

}  // namespace

void run_grid(std::int64_t blocks, int threads, int shared_bytes, int cluster_blocks,
              const Action& kernel) {
  if (blocks % cluster_blocks != 0 || threads % kLanes != 0) throw std::runtime_error("bad grid");
  for (std::int64_t first = 0; first < blocks; first += cluster_blocks) {
    Cluster(first, cluster_blocks, threads, shared_bytes, kernel).run();
  }
}

Thread& self() { return *cluster().current; }

void require(bool holds, const char* fault) {
  if (holds) return;
  cluster().fault = fault;
  if (cluster().current != nullptr) cluster().suspend();
}

void wait_until(const std::function<bool()>& ready) {
  cluster().current->ready = &ready;
  cluster().suspend();
  cluster().current->ready = nullptr;
}

void in_background(Action action) { cluster().background.push_back(std::move(action)); }

std::byte* shared_memory() {
  return reinterpret_cast<std::byte*>(cluster().blocks[self().rank].shared.data());
}

std::byte* twin(int rank, const void* shared, int bytes) {
  const std::ptrdiff_t offset = static_cast<const std::byte*>(shared) - shared_memory();
  require(offset >= 0 && offset + bytes <= cluster().shared_bytes, "outside shared memory");
  require(is_running(rank), "an access to a block that is not running");
  return reinterpret_cast<std::byte*>(cluster().blocks[rank].shared.data()) + offset;
}

bool is_running(int rank) {
  return rank < std::ssize(cluster().blocks) && cluster().blocks[rank].running > 0;
}

void sync_block() { cluster().blocks[self().rank].barrier.pass(self().block_size.x); }

void sync_cluster() { cluster().barrier.pass(cluster().fibers.size()); }

const WarpWords& exchange(const Words& mine) {
  Warp& warp = cluster().warp();
  WarpWords& words = warp.words[warp.barrier.round % 2];
  words[self().thread.x % kLanes] = mine;
  warp.barrier.pass(kLanes);
  return words;
}

}  // namespace ridgeline::simulator
