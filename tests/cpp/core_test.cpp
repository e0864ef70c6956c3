#include <gtest/gtest.h>

#include <limits>
#include <random>

#include "core/divisor.h"
#include "core/layout.h"
#include "core/number.h"

namespace ridgeline {
namespace {

TEST(Divisor, IsExactOverTheWholeRange) {
  constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
  std::mt19937_64 random(0);
  const auto draw = [&] { return static_cast<int64_t>(random() >> (1 + random() % 63)); };
  for (int i = 0; i < 20000; ++i) {
    const int64_t d = i < 63 ? int64_t{1} << i : std::max<int64_t>(draw(), 1);
    const Divisor divisor(d);
    for (const int64_t n : {int64_t{0}, d - 1, d, kMax, kMax / d * d - 1, draw()}) {
      ASSERT_EQ(n / divisor, n / d) << n << " / " << d;
      ASSERT_EQ(n % divisor, n % d) << n << " % " << d;
    }
  }
}

TEST(Divisor, IsExactInFewerBitsForSmallNumbers) {
  constexpr std::uint32_t kMax = std::numeric_limits<std::int32_t>::max();
  std::mt19937 random(0);
  const auto draw = [&] { return static_cast<std::uint32_t>(random() >> (1 + random() % 31)); };
  for (int i = 0; i < 20000; ++i) {
    const std::uint32_t d = i < 31 ? 1U << i : i < 40 ? kMax + 31 - i : std::max(draw(), 1U);
    const Divisor divisor(d);
    for (const std::uint32_t n : {0U, d - 1, d, kMax, kMax / d * d - 1, draw()}) {
      ASSERT_EQ(divisor.divide_small(n), n / d) << n << " / " << d;
    }
  }
}

template <class T>
void expect_ties_go_to_even(int infinity) {
  for (int bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(T{static_cast<std::uint16_t>(bits)});
    const float high = widen(T{static_cast<std::uint16_t>(bits + 1)});
    const float tie = low + (high - low) / 2;
    ASSERT_EQ(narrow<T>(low).bits, bits);
    ASSERT_EQ(narrow<T>(tie).bits, bits + bits % 2);
    ASSERT_EQ(narrow<T>(std::nextafter(tie, low)).bits, bits);
    ASSERT_EQ(narrow<T>(-std::nextafter(tie, high)).bits, (bits + 1) | 0x8000);
  }
  EXPECT_EQ(narrow<T>(std::numeric_limits<float>::max()).bits, infinity);
  EXPECT_TRUE(std::isnan(widen(narrow<T>(std::numeric_limits<float>::quiet_NaN()))));
}

TEST(Number, HalfRoundsToNearestEven) { expect_ties_go_to_even<Half>(0x7c00); }

TEST(Number, BFloat16RoundsToNearestEven) { expect_ties_go_to_even<BFloat16>(0x7f80); }

TEST(Layout, OrderSkipsUnitAxesAndBroadcasts) {
  EXPECT_EQ(memory_order({2, 3, 1, 5}, {15, 1, 99, 3}), (AxisOrder{0, 3, 1}));
  EXPECT_EQ(memory_order({2, 3, 5}, {0, 1, 3}), (AxisOrder{0, 1, 2}));
}

TEST(Layout, CopyJoinsAxesThatBothSidesKeepTogether) {
  const Dims sizes{2, 3, 4, 5};
  const StridedCopy copy = describe_copy({nullptr, DType::float32, sizes, {60, 1, 15, 3}},
                                         {nullptr, DType::float32, sizes, {60, 20, 5, 1}});
  ASSERT_EQ(copy.rank, 3);
  EXPECT_EQ(copy.axes[0].size, 20);
  EXPECT_EQ(copy.axes[1].from_stride, 1);
}

}  // namespace
}  // namespace ridgeline
