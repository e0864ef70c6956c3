// On the CPU, the mask is a plain string of bits: one for each element of the working layout.
#pragma once

#include <atomic>

#include "core/portable.h"

namespace ridgeline::norm {

/// Up to 16 bits from bit `at` on, with any others above them.
RIDGELINE_INLINE unsigned read_mask(const std::uint8_t* mask, std::uint64_t at, int count) {
  const std::uint64_t first = at / 8;
  const std::uint64_t last = (at + count - 1) / 8;
  return (mask[first] | mask[(first + last + 1) / 2] << 8 | mask[last] << 16) >> at % 8;
}

/// Writes bits in order into a cleared mask. Other threads may share its first and last byte.
class MaskWriter {
 public:
  RIDGELINE_INLINE MaskWriter(std::uint8_t* mask, std::uint64_t at)
      : next_(mask + at / 8), filled_(at % 8), shared_(filled_ != 0) {}

  RIDGELINE_INLINE void append(unsigned bits, int count) {
    pending_ |= (bits & ((1U << count) - 1)) << filled_;
    for (filled_ += count; filled_ >= 8; filled_ -= 8) {
      if (shared_) {
        flush();
      } else {
        *next_ = pending_;
      }
      shared_ = false;
      pending_ >>= 8;
      ++next_;
    }
  }

  /// Must follow the last `append`.
  RIDGELINE_INLINE void flush() const {
    if (filled_ > 0) std::atomic_ref(*next_).fetch_or(pending_, std::memory_order_relaxed);
  }

 private:
  std::uint8_t* next_;
  unsigned pending_ = 0, filled_;
  bool shared_;
};

}  // namespace ridgeline::norm
