// Ranks in one process, whose shares lie side by side, against one norm of their joined batch.
#include "ridgeline/sync_norm.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "buffer.h"
#include "core/layout.h"

namespace ridgeline {
namespace {

constexpr int64_t kSamples = 6, kChannels = 70;
constexpr NormOptions kOptions{.kind = NormKind::batch, .activation = Activation::silu};

std::vector<float> draw(int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(1);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

// The rows from `first` to `last`.
TensorView slice(TensorView view, int64_t first, int64_t last) {
  view.data = static_cast<float*>(view.data) + first * view.strides[0];
  view.sizes[0] = last - first;
  return view;
}

struct Step {
  Device device;
  Dims sizes, strides;
  int64_t count = element_count(sizes);
  Buffer<float> x{device, draw(count, 0)}, dy{device, draw(count, 1)};
  Buffer<float> y{device, std::size_t(count)}, dx{device, std::size_t(count)};
  Buffer<float> weight{device, draw(kChannels, 2)}, dweight{device, kChannels};
  Buffer<float> mean{device, kChannels}, variance{device, kChannels};
  Buffer<float> running_mean{device, draw(kChannels, 3)}, running_var{device, draw(kChannels, 4)};

  TensorView part(Buffer<float>& buffer, int64_t first, int64_t last) const {
    return slice(buffer.view(DType::float32, sizes, strides), first, last);
  }
  static TensorView vector(Buffer<float>& buffer) {
    return buffer.view(DType::float32, {kChannels}, {1});
  }
  static TensorView statistic(Buffer<float>& buffer) {
    return buffer.view(DType::float32, {1, kChannels}, {kChannels, 1});
  }

  NormForwardArgs forward(int64_t first, int64_t last) {
    NormForwardArgs args{.input = part(x, first, last),
                         .output = part(y, first, last),
                         .weight = vector(weight),
                         .mean = statistic(mean),
                         .variance = statistic(variance)};
    if (last == kSamples) {  // the ranks have one copy between them
      args.running_mean = vector(running_mean);
      args.running_var = vector(running_var);
    }
    return args;
  }

  NormBackwardArgs backward(int64_t first, int64_t last) {
    return {.grad_output = part(dy, first, last),
            .input = part(x, first, last),
            .weight = vector(weight),
            .mean = statistic(mean),
            .variance = statistic(variance),
            .grad_input = part(dx, first, last),
            .grad_weight = vector(dweight)};
  }

  template <class Args>
  void run(const Args& args, const Exchange& exchange) const {
    with_workspace(device, sync_norm_workspace(args, kOptions, exchange),
                   [&](const Context& context) { sync_norm(args, kOptions, exchange, context); });
  }
};

void expect_near(const std::vector<float>& found, const std::vector<float>& expected) {
  for (std::size_t i = 0; i < found.size(); ++i) {
    ASSERT_NEAR(found[i], expected[i], 2e-5 * (1 + std::abs(expected[i]))) << "at " << i;
  }
}

class SyncNorm : public OnDevice {};

TEST_P(SyncNorm, EqualsTheJoinedBatch) {
  const Dims cuts{0, 0, 1, 4, kSamples};
  const int64_t ranks = std::ssize(cuts) - 1;
  for (const int64_t length : {1, 131}) {
    for (const AxisOrder& order : {AxisOrder{0, 1, 2}, AxisOrder{0, 2, 1}}) {
      const Dims sizes{kSamples, kChannels, length};
      Step whole{device_, sizes, dense_strides(sizes, order)};
      const NormForwardArgs forward = whole.forward(0, kSamples);
      const NormBackwardArgs backward = whole.backward(0, kSamples);
      with_workspace(device_, norm_forward_workspace(forward, kOptions),
                     [&](const Context& context) { norm_forward(forward, kOptions, context); });
      with_workspace(device_, norm_backward_workspace(backward, kOptions),
                     [&](const Context& context) { norm_backward(backward, kOptions, context); });

      Step split{device_, sizes, whole.strides};
      Buffer<float> memory(device_, ranks * 3 * kChannels);
      const TensorView shares =
          memory.view(DType::float32, {ranks, 3, kChannels}, {3 * kChannels, kChannels, 1});
      const auto share = [&](int64_t r) {
        return Exchange{SyncStage::share, slice(shares, r, r + 1)};
      };
      const Exchange finish{SyncStage::finish, shares};
      std::vector<float> dweight(kChannels);
      for (int64_t r = 0; r < ranks; ++r) split.run(split.forward(cuts[r], cuts[r + 1]), share(r));
      for (int64_t r = 0; r < ranks; ++r) split.run(split.forward(cuts[r], cuts[r + 1]), finish);
      for (int64_t r = 0; r < ranks; ++r) {
        split.run(split.backward(cuts[r], cuts[r + 1]), share(r));
        std::ranges::transform(dweight, split.dweight.values(), dweight.begin(), std::plus{});
      }
      for (int64_t r = 0; r < ranks; ++r) split.run(split.backward(cuts[r], cuts[r + 1]), finish);

      expect_near(split.y.values(), whole.y.values());
      expect_near(split.dx.values(), whole.dx.values());
      expect_near(dweight, whole.dweight.values());
      expect_near(split.running_mean.values(), whole.running_mean.values());
      expect_near(split.running_var.values(), whole.running_var.values());
    }
  }
}

TEST_P(SyncNorm, CountsBeyondAnyInteger) {
  // Two ranks of 2^70 values each, with means of 1 and 3 and variances of 4.
  Buffer<float> shares(device_, {0x1p70F, 1, 4, 0x1p70F, 3, 4});
  Buffer<float> x(device_, std::vector<float>{2});
  Buffer<float> y(device_, 1);
  Buffer<float> mean(device_, 1);
  Buffer<float> variance(device_, 1);
  const auto one = [](Buffer<float>& buffer) {
    return buffer.view(DType::float32, {1, 1}, {1, 1});
  };
  const NormForwardArgs args{
      .input = one(x), .output = one(y), .mean = one(mean), .variance = one(variance)};
  const Exchange exchange{SyncStage::finish, shares.view(DType::float32, {2, 3, 1}, {3, 1, 1})};
  with_workspace(device_, sync_norm_workspace(args, kOptions, exchange),
                 [&](const Context& context) { sync_norm(args, kOptions, exchange, context); });
  EXPECT_FLOAT_EQ(mean.values()[0], 2);
  EXPECT_FLOAT_EQ(variance.values()[0], 5);
}

INSTANTIATE_TEST_SUITE_P(Plans, SyncNorm, testing::Values("cpu", "rows", "columns"),
                         device_and_number);

TEST(SyncNormErrors, SharesAndOptionsAreChecked) {
  Step step{{}, {kSamples, kChannels}, {kChannels, 1}};
  Buffer<float> memory({}, 3 * kChannels);
  const NormForwardArgs args = step.forward(0, kSamples);
  const TensorView shares = memory.view(DType::float32, {1, 3, kChannels}, {1, kChannels, 1});
  EXPECT_NO_THROW(sync_norm_workspace(args, kOptions, {.shares = shares}));
  EXPECT_THROW(sync_norm_workspace(args, {}, {.shares = shares}), std::invalid_argument);
  EXPECT_THROW(sync_norm_workspace(args, kOptions, {.shares = slice(shares, 0, 2)}),
               std::invalid_argument);
  EXPECT_THROW(sync_norm_workspace(args, kOptions, {SyncStage::finish, slice(shares, 0, 0)}),
               std::invalid_argument);
}

}  // namespace
}  // namespace ridgeline
