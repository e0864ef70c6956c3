// A GPU's threads as fibers, one cluster at a time, for checking a kernel's logic without a card.
//
// Warps run at random speeds, and copies land at random times after spoiling their destination. So
// a missing wait shows as a wrong result, and a wrong count as a deadlock. It knows nothing of
// speed, of memory ordering or of the compiler's registers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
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
  Position thread, block, block_size;
  int rank = 0;
  bool follows_previous_kernel = false;
  /// What has been started, and happens only when the thread waits for it.
  std::vector<Action> open_copies, multiplies;
  std::deque<std::vector<Action>> copy_groups;
};

/// Throws std::runtime_error after a fault or a deadlock.
void run_grid(std::int64_t blocks, int threads, int shared_bytes, int cluster_blocks,
              const Action& kernel);

Thread& self();
void require(bool holds, const char* fault);
void wait_until(const std::function<bool()>& ready);
void in_background(Action action);

std::byte* shared_memory();
/// Where this block's `bytes` at `shared` are in another, which must still be running.
std::byte* twin(int rank, const void* shared, int bytes);
bool is_running(int rank);

void sync_block();
void sync_cluster();
/// Every lane gives its words, and gets all of them.
const WarpWords& exchange(const Words& mine = {});

}  // namespace ridgeline::simulator
