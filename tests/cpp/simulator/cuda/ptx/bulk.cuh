#pragma once

#include "cuda/ptx.cuh"
#include "cuda/tensor_map.h"

namespace ridgeline::cuda {

class CopySignal {
 public:
  void expect(int threads) {
    require(threads > 0 && threads < 1 << 20, "a count that no signal can hold");
    expected_ = pending_ = threads;
    round_ = bytes_ = 0;
  }

  void arrive_announcing(int bytes) { count(1, bytes); }
  void arrive_in(int rank) { in(rank).count(1, 0); }

  template <bool kForCluster = false>
  void wait(int round) const {
    simulator::wait_until([&] { return round_ != (round & 1); });
  }

  /// Runs `write` at some later time, and then counts its bytes in block `rank`.
  void land_later(int rank, int bytes, const simulator::Action& write) {
    simulator::in_background([=, twin = &in(rank)] {
      require(simulator::is_running(rank), "a copy into a block that has ended");
      write();
      twin->count(0, -bytes);
    });
  }

 private:
  CopySignal& in(int rank) {
    return *reinterpret_cast<CopySignal*>(simulator::twin(rank, this, sizeof(*this)));
  }

  void count(int arrivals, int bytes) {
    require(round_ <= 1, "a signal that is not set up");
    require(pending_ >= arrivals, "too many arrivals");
    pending_ -= arrivals;
    bytes_ += bytes;
    if (pending_ > 0 || bytes_ != 0) return;
    pending_ = expected_;
    round_ ^= 1;
  }

  // The counters are as wide as the hardware's.
  std::int64_t bytes_ : 21;
  std::uint64_t expected_ : 20, pending_ : 20, round_ : 3;
};

inline void publish_signals() {}
inline void sync_cluster() { simulator::sync_cluster(); }
inline void prefetch_map(const TensorMap& /*map*/) {}

inline bool elect_one() {
  __syncwarp();
  return threadIdx.x % 32 == 0;
}

inline void copy_bulk(void* shared, const void* global, int bytes, bool /*once*/,
                      CopySignal& done) {
  std::byte* to = begin_copy(self().rank, shared, bytes, global);
  done.land_later(self().rank, bytes, [=] { std::memcpy(to, global, bytes); });
}

/// What the simulator keeps in a TensorMap.
struct Rows {
  const std::byte* data;
  int64_t count, bytes, pitch;
  int box_rows;
};

inline void copy_box(void* shared, const TensorMap& map, int byte, int row, int blocks,
                     CopySignal& done) {
  Rows rows{};
  std::memcpy(&rows, &map, sizeof(rows));
  require(shared_address(shared) % 1024 == 0, "a box off its swizzle's boundary");
  for (int block = 0; block < blocks; ++block) {
    const int rank = blocks == 1 ? self().rank : block, bytes = rows.box_rows * kBoxBytes;
    std::byte* to = begin_copy(rank, shared, bytes, rows.data);
    done.land_later(rank, bytes, [=] {
      for (int at = 0; at < bytes; ++at) {
        const int64_t r = row + at / kBoxBytes, b = byte + at % kBoxBytes;
        const bool inside = r < rows.count && b < rows.bytes;
        to[at ^ (at >> 7) % 8 << 4] = inside ? rows.data[r * rows.pitch + b] : std::byte{};
      }
    });
  }
}

inline void send(int rank, void* shared, uint4 words, CopySignal& done) {
  std::byte* to = begin_copy(rank, shared, sizeof(words), nullptr);
  done.land_later(rank, sizeof(words), [=] { std::memcpy(to, &words, sizeof(words)); });
}

}  // namespace ridgeline::cuda
