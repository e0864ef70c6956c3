// Hopper's copy engine, and the clusters of blocks that it can copy between.
#pragma once

#include "cuda/ptx.cuh"
#include "cuda/tensor_map.h"

namespace ridgeline::cuda {

/// Where `shared` is in block `rank` of this cluster.
__device__ __forceinline__ std::uint32_t address_in(int rank, const void* shared) {
  std::uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(rank));
  return address;
}

/// In shared memory. A round ends when all threads have arrived and all announced bytes have come.
class CopySignal {
 public:
  __device__ __forceinline__ void expect(int threads) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads)
                 : "memory");
  }

  __device__ __forceinline__ void arrive_announcing(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  /// Arrives at this signal's twin in a block of the cluster.
  __device__ __forceinline__ void arrive_in(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, this))
                 : "memory");
  }

  /// Only the parity of `round` counts, and round -1 has ended. A wait of many seconds is a fault,
  /// which ends the kernel instead of hanging the card.
  template <bool kForCluster = false>
  __device__ __forceinline__ void wait(int round) const {
    for (int tries = 0; !has_ended<kForCluster>(round); ++tries) {
      // A store to null, since a trap makes the assembler spill in warpgroups that have grown.
      if (tries == 1 << 26) asm volatile("st.global.u32 [%0], 0;" ::"l"(std::uint64_t{0}));
    }
  }

 private:
  template <bool kForCluster>
  __device__ __forceinline__ bool has_ended(int round) const {
    int ended;
    if constexpr (kForCluster) {
      asm volatile(
          "{ .reg .pred p;"
          "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
          "selp.b32 %0, 1, 0, p; }"
          : "=r"(ended)
          : "r"(shared_address(this)), "r"(round & 1)
          : "memory");
    } else {
      asm volatile(
          "{ .reg .pred p;"
          "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          "selp.b32 %0, 1, 0, p; }"
          : "=r"(ended)
          : "r"(shared_address(this)), "r"(round & 1)
          : "memory");
    }
    return ended != 0;
  }

  std::uint64_t state_;
};

/// Between setting signals up and the barrier that lets others use them.
__device__ __forceinline__ void publish_signals() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Orders no memory but the signals that were published.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// True in one lane of the warp. Unlike a test of the lane, it spares each copy a loop over lanes.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

/// Addresses and length are multiples of 16. What is read only `once` leaves the cache first.
__device__ __forceinline__ void copy_bulk(void* shared, const void* global, int bytes, bool once,
                                          CopySignal& done) {
  if (once) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(shared)),
        "l"(global), "r"(bytes), "r"(shared_address(&done))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1], %2, [%3];" ::"r"(shared_address(shared)),
        "l"(global), "r"(bytes), "r"(shared_address(&done))
        : "memory");
  }
}

__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// Copies a box to the same place in the cluster's first `blocks` blocks, and signals in each.
__device__ __forceinline__ void copy_box(void* shared, const TensorMap& map, int byte, int row,
                                         int blocks, CopySignal& done) {
  if (blocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)),
        "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&done))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
        "l"(&map), "r"(byte), "r"(row), "r"(shared_address(&done)),
        "h"(static_cast<std::uint16_t>((1 << blocks) - 1))
        : "memory");
  }
}

/// Stores 16 bytes into block `rank`, and counts them at its twin of `done`.
__device__ __forceinline__ void send(int rank, void* shared, uint4 words, CopySignal& done) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address_in(rank, shared)),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(address_in(rank, &done))
      : "memory");
}

}  // namespace ridgeline::cuda
