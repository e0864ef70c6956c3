// Switches between stacks. swapcontext would spend most of the simulator's time on signal masks.
#pragma once

#include <cstddef>
#include <memory>

namespace ridgeline::simulator {

/// Where some code left off.
struct Continuation {
  void* words[5];
};

/// Leaves off at `from`, and goes on at `to`.
void switch_to(Continuation& from, Continuation& to);

/// A stack, on which `body` runs from the first switch to `place` on. `body` must never return.
class Fiber {
 public:
  explicit Fiber(void (*body)());

  Continuation place{};

 private:
  static constexpr std::size_t kStackBytes = 64 << 10;
  std::unique_ptr<std::byte[]> stack_ = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
};

}  // namespace ridgeline::simulator
