// The public API with no framework. Small enough to run under compute-sanitizer.
#include "ridgeline/row_norm.h"

#include <gtest/gtest.h>

#include <random>

#include "buffer.h"
#include "core/layout.h"
#include "ridgeline/frozen_norm.h"

namespace ridgeline {
namespace {

using Floats = std::vector<float>;

Floats draw(int64_t count, float mean = 0) {
  static std::mt19937 random(0);
  std::normal_distribution<float> normal(mean);
  Floats values(count);
  for (float& value : values) value = normal(random);
  return values;
}

// A float32 tensor in a buffer of exactly its size.
struct Array {
  Dims sizes;
  Buffer<float> buffer;

  Array(Device device, const Dims& sizes) : sizes(sizes), buffer(device, element_count(sizes)) {}
  Array(Device device, const Dims& sizes, float mean)
      : sizes(sizes), buffer(device, draw(element_count(sizes), mean)) {}

  TensorView view() { return buffer.view(DType::float32, sizes, contiguous_strides(sizes)); }
};

// Every operand, with the input shaped (samples, rows, width) or (samples, width, rows).
struct Call {
  Device device;
  Dims sizes;
  RowNormOptions options;
  bool by_row;
  int64_t width = sizes[options.first_axis], rows = sizes[3 - options.first_axis];
  Dims modulation = by_row                    ? sizes
                    : options.first_axis == 1 ? Dims{sizes[0], width, 1}
                                              : Dims{sizes[0], 1, width};
  Array input{device, sizes, 2}, add{device, sizes, 0}, grad{device, sizes, 0};
  Array weight{device, {width}, 0}, bias{device, {width}, 0}, input_bias{device, {width}, 0};
  Array scale{device, modulation, 0}, shift{device, modulation, 0};
  Array output{device, sizes}, sum{device, sizes}, grad_input{device, sizes};
  Array statistics{device, row_norm_statistics_sizes(sizes, options)};
  Array grad_weight{device, {width}}, grad_input_bias{device, {width}},
      grad_scale{device, modulation};

  void run(bool adds) {
    RowNormForwardArgs forward{input.view(),      output.view(), weight.view(), bias.view(),
                               input_bias.view(), scale.view(),  shift.view()};
    forward.statistics = statistics.view();
    RowNormBackwardArgs backward{grad.view(),       input.view(), weight.view(), bias.view(),
                                 input_bias.view(), scale.view(), shift.view(),  statistics.view()};
    backward.grad_input = grad_input.view();
    backward.grad_weight = grad_weight.view();
    backward.grad_input_bias = grad_input_bias.view();
    backward.grad_scale = grad_scale.view();
    if (adds) {
      forward.add = add.view();
      forward.sum = sum.view();
      backward.input = sum.view();
      backward.input_bias.reset();
    }
    with_workspace(device, row_norm_forward_workspace(forward, options),
                   [&](const Context& context) { row_norm_forward(forward, options, context); });
    with_workspace(device, row_norm_backward_workspace(backward, options),
                   [&](const Context& context) { row_norm_backward(backward, options, context); });
    expect_formula(adds);
  }

  void expect_formula(bool adds) {
    const Floats x = input.buffer.values(), other = add.buffer.values(), dz = grad.buffer.values();
    const Floats w = weight.buffer.values(), b = bias.buffer.values(),
                 before = input_bias.buffer.values();
    const Floats factors = scale.buffer.values(), terms = shift.buffer.values();
    std::vector<double> z(x.size()), dx(x.size()), dw(width), d_before(width),
        d_scale(factors.size());
    const auto count = static_cast<double>(width);
    const bool centred = options.kind == RowNormKind::layer;
    for (int64_t row = 0; row < sizes[0] * rows; ++row) {
      const auto at = [&](int64_t c) {
        return options.first_axis == 2 ? row * width + c
                                       : (row / rows * width + c) * rows + row % rows;
      };
      const auto own = [&](int64_t c) { return by_row ? at(c) : row / rows * width + c; };
      const auto mean_of = [&](const auto& term) {
        double total = 0;
        for (int64_t c = 0; c < width; ++c) total += term(c);
        return total / count;
      };
      const auto total = [&](int64_t c) {
        return double{x[at(c)]} + before[c] + (adds ? other[at(c)] : 0);
      };
      const double mean = centred ? mean_of(total) : 0;
      const double deviation =
          std::sqrt(mean_of([&](int64_t c) { return std::pow(total(c) - mean, 2); }) + options.eps);
      const auto y = [&](int64_t c) { return (total(c) - mean) / deviation; };
      const auto dy = [&](int64_t c) { return dz[at(c)] * (1.0 + factors[own(c)]) * w[c]; };
      const double along = mean_of([&](int64_t c) { return dy(c) * y(c); }),
                   constant = centred ? mean_of(dy) : 0;
      for (int64_t c = 0; c < width; ++c) {
        z[at(c)] = (y(c) * w[c] + b[c]) * (1.0 + factors[own(c)]) + terms[own(c)];
        d_before[c] += dx[at(c)] = (dy(c) - constant - y(c) * along) / deviation;
        dw[c] += dz[at(c)] * (1.0 + factors[own(c)]) * y(c);
        d_scale[own(c)] += dz[at(c)] * (y(c) * w[c] + b[c]);
      }
    }
    for (const auto& [found, expected] : {std::pair{&output, &z},
                                          {&grad_input, &dx},
                                          {&grad_weight, &dw},
                                          {&grad_input_bias, &d_before},
                                          {&grad_scale, &d_scale}}) {
      const Floats values = found->buffer.values();
      for (std::size_t i = 0; i < values.size(); ++i) {
        ASSERT_NEAR(values[i], (*expected)[i], 1e-4) << "width " << width << ", element " << i;
      }
    }
  }
};

class RowNorm : public OnDevice {};

TEST_P(RowNorm, AgreesWithTheFormula) {
  int turn = 0;
  for (const int64_t axis : {1, 2}) {
    for (const auto& [rows, width] : {std::pair{40, 24}, {7, 5}, {16, 200}, {1, 16392}, {72, 33}}) {
      for (const bool by_row : {false, true}) {
        const RowNormOptions options{++turn % 3 == 0 ? RowNormKind::rms : RowNormKind::layer, axis};
        Call call{device_, axis == 1 ? Dims{2, width, rows} : Dims{2, rows, width}, options,
                  by_row};
        call.run(false);
        call.run(true);
      }
    }
  }
}

TEST_P(RowNorm, TransposedAndChunkedViewsTakeNoCopy) {
  Array memory(device_, {2, 6, 3, 4, 16}), result(device_, {2, 4, 6, 16});
  const auto view = [&](const Dims& strides) {
    return memory.buffer.view(DType::float32, result.sizes, strides);
  };
  const auto workspace = [&](const Dims& strides) {
    return row_norm_forward_workspace({view(strides), result.view()}, {});
  };
  EXPECT_EQ(workspace({1152, 16, 192, 1}), 0);  // the heads of a third of a projection
  EXPECT_GT(workspace({1152, 32, 192, 2}), 0);
}

TEST_P(RowNorm, FrozenNorm) {
  for (const Dims& sizes : {Dims{3, 5, 7}, Dims{2, 8, 132}, Dims{300, 12, 1}}) {
    const Dims channels{sizes[1]};
    Array input(device_, sizes, 0), residual(device_, sizes, 0), grad(device_, sizes, 0);
    Array weight(device_, channels, 0), bias(device_, channels, 0), mean(device_, channels, 0),
        variance(device_, channels, 9);
    Array output(device_, sizes), grad_input(device_, sizes), coefficients(device_, {2, sizes[1]});
    const int64_t bytes = frozen_norm_mask_bytes(element_count(sizes));
    Buffer<std::uint8_t> gates(device_, bytes);
    const TensorView mask = gates.view(DType::uint8, {bytes}, {1});
    const FrozenNormOptions options{0.5, Activation::leaky_relu, 0.25};
    frozen_norm(FrozenNormForwardArgs{input.view(), weight.view(), bias.view(), mean.view(),
                                      variance.view(), residual.view(), output.view(),
                                      coefficients.view(), mask},
                options, {});
    frozen_norm(FrozenNormBackwardArgs{grad.view(), coefficients.view(), mask,
                                       output.view().strides, grad_input.view()},
                options, {});

    const Floats x = input.buffer.values(), r = residual.buffer.values(), dz = grad.buffer.values();
    const Floats w = weight.buffer.values(), b = bias.buffer.values(), m = mean.buffer.values(),
                 v = variance.buffer.values();
    const Floats y = output.buffer.values(), dx = grad_input.buffer.values();
    for (std::size_t i = 0; i < x.size(); ++i) {
      const std::size_t c = i / sizes[2] % sizes[1];
      const double gain = w[c] / std::sqrt(v[c] + options.eps),
                   z = (x[i] - m[c]) * gain + b[c] + r[i];
      const double slope = z > 0 ? 1 : options.negative_slope;
      ASSERT_NEAR(y[i], z * slope, 1e-5);
      ASSERT_NEAR(dx[i], dz[i] * slope * gain, 1e-5);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, RowNorm, testing::Values("cpu", ""));

}  // namespace
}  // namespace ridgeline
