// A GPU's threads as fibers, one cluster or cooperative grid at a time, for checking a kernel's
// logic without a card.
//
// Warps run at random speeds, and copies and mail land at random times after spoiling their
// destination. So a missing wait shows as a wrong result, and a wrong count as a deadlock. It knows
// nothing of speed, of memory ordering or of the compiler's registers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <vector>

namespace ridgeline::simulator {

using Action = std::function<void()>;
using Words = std::array<std::uint32_t, 9>;
using WarpWords = std::array<Words, 32>;

inline constexpr int kPoison = 0xff;

struct Position {
  unsigned x = 0;
};

struct Thread {
  Position thread, block, block_size, grid_size;
  int rank = 0;
  bool follows_previous_kernel = false;
  /// What has been started, and happens only when the thread waits for it.
  std::vector<Action> open_copies, multiplies;
  std::list<std::vector<Action>> copy_groups;
};

struct Launch {
  std::int64_t blocks;
  int threads, shared_bytes;
  /// The blocks that run at once: a cluster, or all of a cooperative launch.
  int together;
  bool cooperative;
  /// Whether it may start before the kernel ahead of it has ended.
  bool early;
};

/// What a cooperative launch cannot have, as under MPS.
inline int withheld_multiprocessors = 0;

/// Throws std::runtime_error after a fault or a deadlock.
void run_grid(const Launch& launch, const Action& kernel);

Thread& self();
void require(bool holds, const char* fault);
void wait_until(const std::function<bool()>& ready);
void in_background(Action action);
/// A write that other blocks see some time later. It may still be under way as the kernel ends.
void send(Action write);
/// Until a write has landed since this thread last waited for one.
void wait_for_news();

std::byte* shared_memory();
/// Each block has its own, where `__shared__` would be one for all that run at once.
void* static_shared_memory(std::size_t bytes);
/// Where this block's `bytes` at `shared` are in another, which must still be running.
std::byte* twin(int rank, const void* shared, int bytes);
bool is_running(int rank);

void sync_block();
void sync_cluster();
/// The two halves of a cooperative launch's one barrier.
void arrive_in_grid();
void wait_for_grid();
/// Every lane gives its words, and gets all of them.
const WarpWords& exchange(const Words& mine = {});

}  // namespace ridgeline::simulator
