#pragma once

#include <utility>

#include "core/check.h"
#include "cuda_runtime.h"

namespace ridgeline::cuda {

using simulator::require;
using simulator::self;

inline constexpr int kTarget = 90;

inline void allow_next_kernel() {}
inline void wait_for_previous_kernel() { self().follows_previous_kernel = true; }
inline void prefetch_to_l2(const void* /*global*/) {}

inline void prefetch_to_l2(const void* global, std::uint32_t bytes) {
  require(is_aligned(global, 16) && bytes % 16 == 0, "a misaligned prefetch");
}

inline std::byte* aligned_shared_memory() { return simulator::shared_memory(); }
inline std::byte* held_shared_memory() { return simulator::shared_memory(); }
inline uint4* dynamic_shared_memory() {
  return reinterpret_cast<uint4*>(simulator::shared_memory());
}

template <class T>
T& static_shared() {
  return *static_cast<T*>(simulator::static_shared_memory(sizeof(T)));
}

inline unsigned held_thread() { return threadIdx.x; }

inline std::uint32_t shared_address(const void* shared) {
  return static_cast<const std::byte*>(shared) - simulator::shared_memory();
}

/// Returns the destination, spoilt until the copy lands.
inline std::byte* begin_copy(int rank, void* shared, int bytes, const void* global) {
  require(self().follows_previous_kernel, "a copy that overtakes the previous kernel");
  require(is_aligned(shared, 16) && is_aligned(global, 16) && bytes % 16 == 0, "a misaligned copy");
  std::byte* to = simulator::twin(rank, shared, bytes);
  std::memset(to, simulator::kPoison, bytes);
  return to;
}

inline void copy_async(void* shared, const void* global, int bytes = 16) {
  std::byte* to = begin_copy(self().rank, shared, 16, global);
  self().open_copies.emplace_back([=] {
    // compute-sanitizer counts the whole pack as read, so AddressSanitizer gets to see that too.
    if (bytes > 0) std::memcpy(to, global, 16);
    std::memset(to + bytes, 0, 16 - bytes);
  });
}

struct CachePolicy {
  static CachePolicy evict_first() { return {}; }
  static CachePolicy evict_normal() { return {}; }
};

inline void copy_async(void* shared, const void* global, CachePolicy /*policy*/) {
  copy_async(shared, global);
}

template <class T>
void copy_value_async(T* shared, const void* global) {
  std::memset(simulator::twin(self().rank, shared, sizeof(T)), simulator::kPoison, sizeof(T));
  self().open_copies.emplace_back([=] { *shared = *static_cast<const T*>(global); });
}

inline void close_copy_group() {
  self().copy_groups.push_back(std::exchange(self().open_copies, {}));
}

inline void wait_for_copy_groups(int open) {
  for (auto& groups = self().copy_groups; std::ssize(groups) > open; groups.pop_front()) {
    for (const simulator::Action& copy : groups.front()) copy();
  }
}

class Signal {
 public:
  void expect(int threads) {
    expected_ = pending_ = threads;
    round_ = 0;
  }

  void arrive() {
    require(round_ <= 1, "a signal that is not set up");
    if (--pending_ > 0) return;
    pending_ = expected_;
    round_ ^= 1;
  }

  void wait(int round) const {
    simulator::wait_until([&] { return round_ != (round & 1); });
  }

 private:
  alignas(8) std::uint16_t expected_;
  std::uint16_t pending_, round_;
};

/// Polling goes on only once there is news, so that mail which never comes is a deadlock.
inline void pause(unsigned /*nanoseconds*/) { simulator::wait_for_news(); }

template <class Words>
Words load_relaxed(const Words* global) {
  return *global;
}

template <class Words>
void store_relaxed(Words* global, Words words) {
  simulator::send([=] { *global = words; });
}

}  // namespace ridgeline::cuda
