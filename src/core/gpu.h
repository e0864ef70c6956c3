#pragma once

#include <string>

#include "ridgeline/context.h"

namespace ridgeline {

/// What the driver takes of a multiprocessor's shared memory for each block.
inline constexpr int kDriverSharedBytes = 1024;

/// What a plan may know about a card.
struct Gpu {
  std::string name;
  int capability = 0;  // 90 for 9.0
  /// What the code that runs on it was compiled for, which may be an older card.
  int target = 0;
  int multiprocessors = 0;
  int shared_bytes = 0;      // per multiprocessor
  bool cooperative = false;  // blocks of one launch can wait for each other
  bool warpgroups = false;   // wgmma, which takes a build for sm_90a
  int l2_bytes = 0;

  /// Asynchronous copies and barriers, and sparse tensor cores.
  bool has_ampere_instructions() const { return target >= 80; }
  /// Programmatic dependent launch.
  bool chains_launches() const { return target >= 90; }
};

/// Those that a kernel may count on having at once. Throws if the reserve is no count.
int free_multiprocessors(const Gpu& gpu, const Context& context);

/// The card as a plan should see it that runs on so many multiprocessors.
inline Gpu with_multiprocessors(Gpu gpu, int multiprocessors) {
  gpu.multiprocessors = multiprocessors;
  return gpu;
}

}  // namespace ridgeline
