#pragma once

#include <utility>

#include "core/check.h"
#include "cuda_runtime.h"

namespace ridgeline::cuda {

using simulator::require;
using simulator::self;

inline void allow_next_kernel() {}
inline void wait_for_previous_kernel() { self().follows_previous_kernel = true; }
inline void prefetch_to_l2(const void* /*global*/) {}

inline void prefetch_to_l2(const void* global, std::uint32_t bytes) {
  require(is_aligned(global, 16) && bytes % 16 == 0, "a misaligned prefetch");
}

inline std::byte* aligned_shared_memory() { return simulator::shared_memory(); }
inline std::byte* held_shared_memory() { return simulator::shared_memory(); }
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

inline void close_copy_group() {
  self().copy_groups.push_back(std::exchange(self().open_copies, {}));
}

inline void wait_for_copy_groups(int open) {
  for (auto& groups = self().copy_groups; std::ssize(groups) > open; groups.pop_front()) {
    for (const simulator::Action& copy : groups.front()) copy();
  }
}

}  // namespace ridgeline::cuda
