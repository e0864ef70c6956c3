#pragma once

#include <string>

namespace ridgeline {

/// What a plan may know about a card.
struct Gpu {
  std::string name;
  int capability = 0;  // 90 for 9.0
  int multiprocessors = 0;
  int shared_bytes = 0;          // per multiprocessor
  bool cooperative = false;      // blocks of one launch can wait for each other
  bool chains_launches = false;  // programmatic dependent launch, in the card and in this build
  bool warpgroups = false;       // wgmma, likewise
  int l2_bytes = 0;
};

}  // namespace ridgeline
