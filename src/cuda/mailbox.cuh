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

  __device__ __forceinline__ void clear() {
    Words<Mail> words;
    for (auto& word : words.at) word = kEmpty;
    mail_ = std::bit_cast<Mail>(words);
  }

  __device__ __forceinline__ void post(Value value) {
    const auto given = std::bit_cast<Words<Value>>(value);
    Words<Mail> words{};
    // The empty word is a NaN, and so is its neighbour.
    for (int i = 0; i < kWords; ++i) words.at[i] = min(given.at[i], kEmpty - 1);
    store_relaxed(&mail_, std::bit_cast<Mail>(words));
  }

  __device__ __forceinline__ Value receive() const {
    for (int patience = kPatience;; pause(0)) {
      const auto mail = std::bit_cast<Words<Mail>>(load_relaxed(&mail_));
      if (!is_missing(mail)) return opened(mail);
      if (--patience == 0) __trap();
    }
  }

  /// Waits for `count` mailboxes and merges them. A whole warp calls this. Each `lanes` of its
  /// threads share the same mailboxes, and the first of them gets the result.
  template <int kAtOnce, unsigned kPauseNanoseconds>
  static __device__ __forceinline__ Value receive_all(const Mailbox* boxes, int count, int lanes) {
    int patience = kPatience;
    Value total{};
#pragma unroll 1
    for (int first = threadIdx.x & (lanes - 1); first < count; first += kAtOnce * lanes) {
      Words<Mail> mail[kAtOnce] = {};
      bool missing[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) missing[i] = first + i * lanes < count;
      while (true) {
        for (int i = 0; i < kAtOnce; ++i) {
          if (missing[i]) {
            mail[i] = std::bit_cast<Words<Mail>>(load_relaxed(&boxes[first + i * lanes].mail_));
          }
        }
        bool any = false;
        for (int i = 0; i < kAtOnce; ++i) any |= missing[i] = is_missing(mail[i]);
        if (!any) break;
        if (--patience == 0) __trap();
        pause(kPauseNanoseconds);
      }
      Value values[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) values[i] = opened(mail[i]);
      for (int width = kAtOnce / 2; width > 0; width /= 2) {
        for (int i = 0; i < width; ++i) values[i] = merge(values[i], values[i + width]);
      }
      total = merge(total, values[0]);
    }
    return reduce_lanes(total, lanes);
  }

 private:
  static constexpr std::uint32_t kEmpty = ~0U;
  // A cooperative launch guarantees the senders. Should one still not come, fail, not hang.
  static constexpr int kPatience = 1 << 24;

  static __device__ __forceinline__ Value opened(const Words<Mail>& mail) {
    Value value;
    memcpy(&value, &mail, sizeof(Value));
    return value;
  }

  static __device__ __forceinline__ bool is_missing(const Words<Mail>& mail) {
    std::uint32_t highest = 0;
    for (int i = 0; i < kWords; ++i) highest = max(highest, mail.at[i]);
    return highest == kEmpty;
  }

  Mail mail_;
};

}  // namespace ridgeline::cuda
