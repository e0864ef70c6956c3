// Reads a packed block as it lies in memory, two neighbouring rows at a time.
#pragma once

#include <utility>

#include "cpu/vector.h"
#include "sparse/product.h"

namespace ridgeline::sparse::RIDGELINE_ISA {

using namespace cpu::RIDGELINE_ISA;

using V = Vector<float>;

inline constexpr int kPairs = kBandRows / 2;
inline constexpr int kQuadValues = 2 * kQuadGroups;
/// A step is a vector's worth of columns, so its stored values fill half a vector for each row.
inline constexpr int kStepValues = kLanes<float> / 2;
inline constexpr int kQuadSteps = kQuadValues / kStepValues;

/// One quad of an even row and of the next.
template <class T>
class QuadPair {
 public:
  static constexpr BlockShape kBlock{sizeof(T)};

  RIDGELINE_INLINE QuadPair(const std::byte* block, unsigned pair, int quad) {
    constexpr QuadPlace kEven = place_in_block(kBlock, 0, 0);
    constexpr QuadPlace kOdd = place_in_block(kBlock, 1, 0);
    const QuadPlace place = place_in_block(kBlock, 2 * pair % kBandRows, quad);
    even_ = reinterpret_cast<const T*>(block + place.values);
    odd_ = reinterpret_cast<const T*>(block + place.values + (kOdd.values - kEven.values));
    const auto* codes = reinterpret_cast<const std::uint16_t*>(block + place.codes);
    codes_ = codes[0] | std::uint32_t{codes[(kOdd.codes - kEven.codes) / 2]} << 16;
  }

  /// Two bits for each value: the even row's eight, then the odd row's.
  RIDGELINE_INLINE std::uint32_t codes() const { return codes_; }

  /// The even row's in the lower lanes, and the odd row's in the upper.
  RIDGELINE_INLINE V values(int step) const {
    Lanes<Bits<T>, kStepValues> low;
    Lanes<Bits<T>, kStepValues> high;
    std::memcpy(&low, even_ + step * kStepValues, sizeof(low));
    std::memcpy(&high, odd_ + step * kStepValues, sizeof(high));
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return widen_lanes<T>(pick_lanes<kLane...>(low, high));
    }(std::make_integer_sequence<int, kLanes<float>>{});
  }

  /// For each of those values, its column within the step.
  RIDGELINE_INLINE Ints columns(int step) const {
    const auto shifts = tabulate<Words>(
        [&](int i) { return i / kStepValues * 16 + 2 * (step * kStepValues + i % kStepValues); });
    const auto groups = tabulate<Words>([](int i) { return i % kStepValues / 2 * kGroupColumns; });
    return Ints((codes_ >> shifts & 3U) | groups);
  }

 private:
  const T *even_, *odd_;
  std::uint32_t codes_;
};

/// Asks for a pair's share of the next `kBytes`, which follow those at `current`.
template <int kBytes>
RIDGELINE_INLINE void prefetch_next(const void* current, int pair) {
  constexpr int kShare = kBytes / kPairs;
  for (int i = 0; i < kShare; i += 64) {
    prefetch_at(static_cast<const std::byte*>(current), kBytes + pair * kShare + i);
  }
}

/// A vector of running sums. Integers are unsigned, so that they wrap as in the tensor cores.
template <class T>
using RunningSums = std::conditional_t<std::is_integral_v<T>, Words, Floats>;

/// One block's int8 products add up to 2^20 at most, so float32 has held them exactly.
RIDGELINE_INLINE void add_block(Words& sums, V block) {
  sums += Words(__builtin_convertvector(block.raw, Ints));
}

RIDGELINE_INLINE void add_block(Floats& sums, V block) { sums += block.raw; }

}  // namespace ridgeline::sparse::RIDGELINE_ISA
