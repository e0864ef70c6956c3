#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/ptx.cuh"
#include "cuda/reduce.cuh"

namespace ridgeline::cuda {

/// Passes one value of floats between running blocks, in one access. It starts with all bits set.
/// Every word says for itself whether it has arrived, which saves a counter's fence and round trip.
template <class Value>
class Mailbox {
  static constexpr int kWords = Words<Value>::kCount;
  using Mail = std::conditional_t<kWords <= 2, uint2, uint4>;
  static_assert(kWords <= 4);

 public:
  static constexpr int kEmptyByte = 0xff;

  __device__ __forceinline__ void post(Value value) {
    const auto given = std::bit_cast<Words<Value>>(value);
    Words<Mail> words{};
    // The empty word is a NaN, and so is its neighbour.
    for (int i = 0; i < kWords; ++i) words.at[i] = min(given.at[i], kEmpty - 1);
    store_relaxed(&mail_, std::bit_cast<Mail>(words));
  }

  /// Waits for `count` mailboxes and merges them. A whole warp calls this, and its first thread
  /// gets the result.
  static __device__ __forceinline__ Value receive_all(const Mailbox* boxes, int count) {
    constexpr int kAtOnce = 8;
    // A cooperative launch guarantees the senders. Should one still not come, fail, not hang.
    int patience = 1 << 24;
    Value total{};
#pragma unroll 1
    for (int first = threadIdx.x % kWarp; first < count; first += kAtOnce * kWarp) {
      Words<Mail> mail[kAtOnce] = {};
      bool missing[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) missing[i] = first + i * kWarp < count;
      while (true) {
        for (int i = 0; i < kAtOnce; ++i) {
          if (missing[i]) {
            mail[i] = std::bit_cast<Words<Mail>>(load_relaxed(&boxes[first + i * kWarp].mail_));
          }
        }
        bool any = false;
        for (int i = 0; i < kAtOnce; ++i) any |= missing[i] = is_missing(mail[i]);
        if (!any) break;
        if (--patience == 0) __trap();
        __nanosleep(200);
      }
      Value values[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) memcpy(&values[i], &mail[i], sizeof(Value));
      for (int width = kAtOnce / 2; width > 0; width /= 2) {
        for (int i = 0; i < width; ++i) values[i] = merge(values[i], values[i + width]);
      }
      total = merge(total, values[0]);
    }
    return reduce_lanes(total, kWarp);
  }

 private:
  static constexpr std::uint32_t kEmpty = ~0U;

  static __device__ __forceinline__ bool is_missing(const Words<Mail>& mail) {
    std::uint32_t highest = 0;
    for (int i = 0; i < kWords; ++i) highest = max(highest, mail.at[i]);
    return highest == kEmpty;
  }

  Mail mail_;
};

}  // namespace ridgeline::cuda
