#pragma once

#include <string>

namespace ridgeline {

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

}  // namespace ridgeline
