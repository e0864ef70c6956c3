// The public API with no framework. Small enough to run under compute-sanitizer.
#include "ridgeline/weight_norm.h"

#include <gtest/gtest.h>

#include <list>
#include <random>

#include "buffer.h"
#include "core/layout.h"

namespace ridgeline {
namespace {

constexpr WeightNormOptions kOptions{.eps = 0.125};

std::vector<float> draw(int64_t count) {
  static std::mt19937 random(0);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

// A weight shaped (outer, slices, inner), normalised along the middle axis.
struct Weight {
  Device device;
  Dims sizes;
  std::size_t count = element_count(sizes), slices = sizes[1];
  Buffer<float> v{device, draw(count)}, g{device, draw(slices)}, grad{device, draw(count)};
  Buffer<float> output{device, count}, norms{device, slices};
  Buffer<float> grad_v{device, count}, grad_g{device, slices};

  Weight(Device device, Dims sizes) : device(device), sizes(std::move(sizes)) {}

  TensorView whole(Buffer<float>& buffer) const {
    return buffer.view(DType::float32, sizes, contiguous_strides(sizes));
  }
  TensorView per_slice(Buffer<float>& buffer) const {
    return buffer.view(DType::float32, {sizes[1]}, {1});
  }

  WeightNormForwardArgs forward() {
    return {whole(v), per_slice(g), 1, whole(output), per_slice(norms)};
  }
  WeightNormBackwardArgs backward() {
    return {whole(grad),      whole(v),      per_slice(g),     -2,
            per_slice(norms), whole(grad_v), per_slice(grad_g)};
  }

  void expect_formula() {
    const auto x = v.values(), scale = g.values(), dw = grad.values();
    std::vector<double> squares(slices), dots(slices);
    const auto slice_of = [&](std::size_t i) { return i / sizes[2] % slices; };
    for (std::size_t i = 0; i < count; ++i) {
      squares[slice_of(i)] += double{x[i]} * x[i];
      dots[slice_of(i)] += double{x[i]} * dw[i];
    }
    const auto w = output.values(), dv = grad_v.values(), dg = grad_g.values();
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t s = slice_of(i);
      const double norm = std::sqrt(squares[s]), length = norm + kOptions.eps;
      ASSERT_NEAR(w[i], scale[s] * x[i] / length, 1e-5);
      ASSERT_NEAR(dg[s], dots[s] / length, 1e-5);
      ASSERT_NEAR(dv[i], scale[s] / length * (dw[i] - x[i] * dots[s] / length / norm), 1e-5);
    }
  }
};

class WeightNorm : public OnDevice {
 protected:
  void run(std::span<const Dims> shapes) const {
    std::list<Weight> weights;
    std::vector<WeightNormForwardArgs> forward;
    std::vector<WeightNormBackwardArgs> backward;
    for (const Dims& sizes : shapes) {
      forward.push_back(weights.emplace_back(device_, sizes).forward());
      backward.push_back(weights.back().backward());
    }
    with_workspace(
        device_, weight_norm_forward_workspace(forward, kOptions),
        [&](const Context& context) { weight_norm_forward(forward, kOptions, context); });
    with_workspace(
        device_, weight_norm_backward_workspace(backward, kOptions),
        [&](const Context& context) { weight_norm_backward(backward, kOptions, context); });
    for (Weight& weight : weights) weight.expect_formula();
  }
};

TEST_P(WeightNorm, AloneAndTogether) {
  const std::vector<Dims> shapes{{1, 70, 96},  {1, 5, 7001}, {1, 3, 9000}, {300, 37, 1},
                                 {40, 9, 3},   {20, 11, 16}, {1, 1, 501},  {1, 300, 2},
                                 {9000, 4, 1}, {1, 9, 1500}};
  for (const Dims& sizes : shapes) run({&sizes, 1});
  run(shapes);
}

INSTANTIATE_TEST_SUITE_P(Plans, WeightNorm, testing::Values("cpu", "", "rows", "columns"));

}  // namespace
}  // namespace ridgeline
