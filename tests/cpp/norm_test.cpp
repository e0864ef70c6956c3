// The public API with no framework. Small enough to run under compute-sanitizer.
#include "ridgeline/norm.h"

#include <gtest/gtest.h>

#include <numbers>
#include <random>

#include "buffer.h"
#include "core/layout.h"
#include "core/number.h"

namespace ridgeline {
namespace {

constexpr double kSlope = 0.25;
constexpr int64_t kGroups = 3;
using Values = std::vector<double>;
using Flags = std::vector<std::uint8_t>;

int64_t place_of(int64_t i, const Dims& sizes) {
  return i / sizes[2] / sizes[1] * sizes[2] + i % sizes[2];
}

// The value and the derivative.
std::pair<double, double> activate(Activation activation, double z) {
  if (activation == Activation::silu) {
    const double sigmoid = 1 / (1 + std::exp(-z));
    return {z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))};
  }
  if (activation == Activation::gelu) {
    const double cdf = std::erfc(-z / std::numbers::sqrt2) / 2;
    return {z * cdf, cdf + z * std::exp(-z * z / 2) / std::sqrt(2 * std::numbers::pi)};
  }
  const double slope = z > 0 ? 1 : kSlope;
  return {z * slope, slope};
}

// activation(norm(x + input_bias) * weight + residual) and its gradients in float64, in (N, C, S)
// order. `valid` is in (N, S) order.
struct Formula {
  Values y, dx, dweight, dinput_bias, dslope;

  Formula(NormKind kind, Activation activation, const Dims& sizes, Values x,
          const Values& input_bias, const Values& weight, const Values& residual, Values& dy,
          const Flags& valid)
      : y(x.size()), dx(x.size()), dweight(sizes[1]), dinput_bias(sizes[1]), dslope(sizes[1]) {
    const auto channel = [&](int64_t i) { return i / sizes[2] % sizes[1]; };
    for (int64_t i = 0; i < std::ssize(x); ++i) x[i] += input_bias[channel(i)];
    std::vector<std::vector<int64_t>> members(sizes[0] * sizes[1]);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      if (valid[place_of(i, sizes)] == 0) continue;
      const int64_t cell = kind == NormKind::batch ? channel(i) : i / sizes[2];
      members[kind == NormKind::group ? cell / (sizes[1] / kGroups) : cell].push_back(i);
    }
    for (const auto& indices : members) {
      const auto mean_of = [&](const auto& term) {
        double sum = 0;
        for (const int64_t i : indices) sum += term(i);
        return sum / static_cast<double>(indices.size());
      };
      const double mean = mean_of([&](int64_t i) { return x[i]; });
      const double deviation =
          std::sqrt(mean_of([&](int64_t i) { return (x[i] - mean) * (x[i] - mean); }) + 1e-5);
      const auto normal = [&](int64_t i) { return (x[i] - mean) / deviation; };
      for (const int64_t i : indices) {
        const double z = normal(i) * weight[channel(i)] + residual[i];
        if (std::abs(z) < 1e-4) dy[i] = 0;  // either side of the kink would be right
        const auto [value, slope] = activate(activation, z);
        y[i] = value;
        dx[i] = dy[i] * slope;
        dweight[channel(i)] += dx[i] * normal(i);
        dslope[channel(i)] += dy[i] * std::min(z, 0.0);
        dx[i] *= weight[channel(i)];
      }
      const double level = mean_of([&](int64_t i) { return dx[i]; });
      const double along = mean_of([&](int64_t i) { return dx[i] * normal(i); });
      for (const int64_t i : indices) {
        dx[i] = (dx[i] - level - normal(i) * along) / deviation;
        dinput_bias[channel(i)] += dx[i];
      }
    }
  }
};

template <class T>
struct Trial {
  Device device;
  DType dtype;
  double rounding;
  Dims sizes;
  Activation activation;
  bool masked = false;
  int reserved_sms = 0;
  std::mt19937 random{0};

  // The first of several samples is all padding. Short rows get no holes: two values that lie close
  // together would magnify every rounding.
  Flags draw_mask() {
    Flags valid(sizes[0] * sizes[2], 1);
    for (int64_t i = 0; masked && i < std::ssize(valid); ++i) {
      const bool hole = sizes[2] > 16 && random() % 3 == 0;
      valid[i] = (i >= sizes[2] || sizes[0] == 1) && !hole ? 1 : 0;
    }
    return valid;
  }

  Values padded(Values values, const Flags& valid) const {
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (valid[place_of(i, sizes)] == 0) values[i] = NAN;
    }
    return values;
  }

  Values draw(int64_t count) {
    std::normal_distribution<float> normal;
    Values values(count);
    for (double& value : values) value = widen(narrow<T>(normal(random)));
    return values;
  }

  int64_t offset(int64_t i, const Dims& strides) const {
    return i / sizes[2] / sizes[1] * strides[0] + i / sizes[2] % sizes[1] * strides[1] +
           i % sizes[2] * strides[2];
  }

  std::vector<T> laid_out(const Values& values, const Dims& strides) const {
    std::vector<T> memory(values.size());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      memory[offset(i, strides)] = narrow<T>(static_cast<Wide<T>>(values[i]));
    }
    return memory;
  }

  void expect(const std::vector<T>& found, const Dims& strides, const Values& expected) const {
    for (int64_t i = 0; i < std::ssize(expected); ++i) {
      ASSERT_NEAR(widen(found[offset(i, strides)]), expected[i],
                  rounding * std::abs(expected[i]) + 1e-5);
    }
  }

  void expect_by_channel(const std::vector<float>& found, const Values& expected) const {
    // Beyond a few thousand terms, the sums themselves are large enough for their rounding to show.
    const double error = 1e-4 * std::max(std::sqrt(sizes[0] * sizes[2] / 4096.0), 1.0);
    for (int64_t c = 0; c < sizes[1]; ++c) ASSERT_NEAR(found[c], expected[c], error);
  }

  // Inputs are in `strides` and results in `result_strides`.
  void run(NormKind kind, const Dims& strides, const Dims& result_strides) {
    const int64_t count = element_count(sizes);
    const Values x = draw(count);
    const Values weight = draw(sizes[1]);
    // A mask has kernels of its own only without a residual.
    const bool adds = !masked || activation == Activation::prelu;
    const Values residual = adds ? draw(count) : Values(count);
    Values dy = draw(count);
    const bool prelu = activation == Activation::prelu;  // and with it, an input bias
    const Values input_bias = prelu ? draw(sizes[1]) : Values(sizes[1]);
    const Flags valid = draw_mask();
    const Formula formula(kind, activation, sizes, x, input_bias, weight, residual, dy, valid);

    Buffer<T> input(device, laid_out(padded(x, valid), strides));
    Buffer<T> added(device, laid_out(padded(residual, valid), strides));
    Buffer<T> grad(device, laid_out(padded(dy, valid), strides));
    Buffer<T> output(device, count);
    Buffer<T> grad_input(device, count);
    Buffer<float> scales(device, std::vector<float>(weight.begin(), weight.end()));
    Buffer<float> shifts(device, std::vector<float>(input_bias.begin(), input_bias.end()));
    Buffer<float> slope(device, std::vector<float>{kSlope});
    Buffer<float> grad_weight(device, weight.size());
    Buffer<float> grad_input_bias(device, weight.size());
    Buffer<float> grad_slope(device, weight.size());

    const NormOptions options{
        .kind = kind, .num_groups = kGroups, .activation = activation, .negative_slope = kSlope};
    NormForwardArgs forward{.input = input.view(dtype, sizes, strides),
                            .output = output.view(dtype, sizes, result_strides),
                            .weight = scales.view(DType::float32, {sizes[1]}, {1})};
    if (adds) forward.residual = added.view(dtype, sizes, strides);
    const NormSavedState saved = norm_saved_state(forward.input, adds, options);
    const Dims& shape = saved.statistics_sizes;
    const int64_t mask_bytes = saved.mask_bytes.value_or(0);
    Buffer<Wide<T>> mean(device, element_count(shape));
    Buffer<Wide<T>> variance(device, element_count(shape));
    Buffer<std::uint8_t> mask(device, mask_bytes);
    NormBackwardArgs backward{
        .grad_output = grad.view(dtype, sizes, strides),
        .input = forward.input,
        .weight = forward.weight,
        .mean = forward.mean.emplace(mean.view(saved.statistics_dtype, shape, {shape[1], 1})),
        .variance =
            forward.variance.emplace(variance.view(saved.statistics_dtype, shape, {shape[1], 1})),
        .grad_input = grad_input.view(dtype, sizes, result_strides),
        .grad_weight = grad_weight.view(DType::float32, {sizes[1]}, {1})};
    if (saved.mask_bytes) {
      backward.mask = forward.mask.emplace(mask.view(DType::uint8, {mask_bytes}, {1}));
    } else {
      backward.residual = forward.residual;
    }
    Buffer<std::uint8_t> flags(device, valid);
    Buffer<Wide<T>> counts(device, element_count(shape));
    if (masked) {
      backward.valid = forward.valid =
          flags.view(DType::uint8, {sizes[0], 1, sizes[2]}, {sizes[2], 1, 1});
      backward.count =
          forward.count.emplace(counts.view(saved.statistics_dtype, shape, {shape[1], 1}));
    }
    if (prelu) {
      backward.input_bias = forward.input_bias = shifts.view(DType::float32, {sizes[1]}, {1});
      backward.slope = forward.slope = slope.view(DType::float32, {1}, {1});
      backward.grad_input_bias = grad_input_bias.view(DType::float32, {sizes[1]}, {1});
      backward.grad_slope = grad_slope.view(DType::float32, {sizes[1]}, {1});
    }

    const auto run_forward = [&] {
      with_workspace(
          device, norm_forward_workspace(forward, options),
          [&](const Context& context) { norm_forward(forward, options, context); }, reserved_sms);
    };
    run_forward();
    with_workspace(
        device, norm_backward_workspace(backward, options),
        [&](const Context& context) { norm_backward(backward, options, context); }, reserved_sms);

    expect(output.values(), result_strides, formula.y);
    expect(grad_input.values(), result_strides, formula.dx);
    expect_by_channel(grad_weight.values(), formula.dweight);

    forward.output = input.view(dtype, sizes, strides);
    run_forward();
    expect(input.values(), strides, formula.y);

    if (!prelu) return;
    expect_by_channel(grad_input_bias.values(), formula.dinput_bias);
    expect_by_channel(grad_slope.values(), formula.dslope);
  }
};

class Norm : public OnDevice {
 protected:
  template <class T>
  void sweep(DType dtype, double rounding, bool masked = false) {
    using enum Activation;
    std::vector<std::pair<Dims, Activation>> cases{
        {{8, 24, 200}, leaky_relu}, {{3, 9, 301}, leaky_relu}, {{2, 24, 72}, prelu}};
    std::vector<AxisOrder> orders{{0, 1, 2}, {0, 2, 1}, {1, 2, 0}};
#ifdef RIDGELINE_SIMULATED
    // In a layout that it is not meant for, a plan takes thousands of blocks.
    cases = {{{2, 24, 40}, leaky_relu}, {{2, 3, 37}, leaky_relu}, {{2, 3, 37}, prelu}};
    const std::string_view plan = GetParam();
    const bool across =
        plan.starts_with("columns") || plan.starts_with("tile") || plan.starts_with("held");
    orders = {orders[across ? 1 : 0]};
#endif
    if (device_.type == DeviceType::cpu) {
      cases.insert(cases.end(), {{{9, 531, 5}, leaky_relu},
                                 {{2, 3, 1259}, leaky_relu},
                                 {{2, 21, 37}, silu},
                                 {{2, 21, 37}, gelu},
                                 {{2, 21, 37}, prelu}});
    }
    for (const auto& [sizes, activation] : cases) {
      Trial<T> trial{device_, dtype, rounding, sizes, activation, masked};
      for (const auto kind : {NormKind::instance, NormKind::batch, NormKind::group}) {
        for (const AxisOrder& order : orders) {
          trial.run(kind, dense_strides(sizes, order), dense_strides(sizes, order));
        }
      }
      trial.run(NormKind::group, dense_strides(sizes, orders[0]), dense_strides(sizes, {0, 2, 1}));
    }
  }
};

TEST_P(Norm, Float16) { sweep<Half>(DType::float16, 0x1p-10); }
TEST_P(Norm, BFloat16) { sweep<BFloat16>(DType::bfloat16, 0x1p-7); }
TEST_P(Norm, Float32) { sweep<float>(DType::float32, 0x1p-23); }
TEST_P(Norm, Float64) { sweep<double>(DType::float64, 0); }
TEST_P(Norm, MaskedFloat16) { sweep<Half>(DType::float16, 0x1p-10, true); }
TEST_P(Norm, MaskedFloat32) { sweep<float>(DType::float32, 0x1p-23, true); }

INSTANTIATE_TEST_SUITE_P(
    Plans, Norm,
    testing::Values(
        "cpu", "rows,row_reduce_packs=1", "rows,vectors=0", "columns,column_reduce_width=3",
        "columns,vectors=0,hopper=0", "resident",
        "resident,resident_run_bytes=256,pipeline_tile_bytes=256,pipeline_thread_bytes=4", "tile",
        "block", "held,held_width=1"),
    device_and_number);

// The kernels whose blocks wait for each other, with as few multiprocessors as make them go round.
class CooperativeNorm : public OnDevice {
 protected:
  void run(NormKind kind, const Dims& sizes, int blocks, Activation activation, bool masked) {
    const int reserved = cuda::gpu(device_.index).multiprocessors - blocks;
    const bool held = std::string_view(GetParam()).starts_with("held");
    const Dims strides = dense_strides(sizes, held ? AxisOrder{0, 2, 1} : AxisOrder{0, 1, 2});
    Trial<Half>{device_, DType::float16, 0x1p-10, sizes, activation, masked, reserved}.run(
        kind, strides, strides);
  }
};

// From a ring that is never full, to steps that are parked, held, streamed and read again.
TEST_P(CooperativeNorm, AnyLength) {
  for (const int64_t length : {700, 1500, 2300, 5000, 7000, 11001}) {
    run(NormKind::batch, {1, 24, length}, 2, Activation::leaky_relu, false);
  }
  run(NormKind::batch, {1, 24, 11001}, 2, Activation::prelu, false);
  run(NormKind::batch, {1, 24, 11001}, 2, Activation::leaky_relu, true);
}

TEST_P(CooperativeNorm, AnyReserve) {
  for (const int blocks : {5, 4, 3, 1, -9}) {
    run(NormKind::group, {2, 24, 900}, blocks, Activation::leaky_relu, blocks % 2 == 0);
    run(NormKind::instance, {2, 24, 300}, blocks, Activation::prelu, false);
  }
}

#ifdef RIDGELINE_SIMULATED
TEST_P(CooperativeNorm, FallsBackIfTheBlocksCannotAllRun) {
  simulator::withheld_multiprocessors = 4;
  run(NormKind::batch, {1, 24, 2300}, 5, Activation::leaky_relu, false);
  simulator::withheld_multiprocessors = 0;
}
#endif

INSTANTIATE_TEST_SUITE_P(
    Plans, CooperativeNorm,
    testing::Values("held,held_slots=4", "held,held_width=1,held_round_percent=0",
                    "resident,resident_run_bytes=256,pipeline_tile_bytes=4096"),
    device_and_number);

TEST(NormErrors, NothingIsWrittenWithTooLittleWorkspace) {
  Buffer<float> x({}, {1, 2, 3, 4});
  Buffer<float> y({}, {5, 5, 5, 5});
  const NormForwardArgs args{.input = x.view(DType::float32, {1, 1, 4}, {4, 4, 1}),
                             .output = y.view(DType::float32, {1, 1, 4}, {4, 4, 1})};
  EXPECT_THROW(norm_forward(args, {}, {}), std::invalid_argument);
  EXPECT_EQ(y.values(), std::vector<float>(4, 5));
}

TEST(NormErrors, MalformedViewsAreNamed) {
  Buffer<float> x({}, 8);
  const TensorView good = x.view(DType::float32, {1, 2, 4}, {8, 4, 1});
  const auto message = [&](const auto& spoil) -> std::string {
    NormForwardArgs args{.input = good, .output = good};
    spoil(args.output);
    try {
      norm_forward_workspace(args, {});
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
    return "no error";
  };
  EXPECT_EQ(message([](auto& view) { view.data = nullptr; }),
            "instance_norm: output must have data, got a null pointer");
  EXPECT_EQ(message([](auto& view) { view.strides = {1}; }),
            "instance_norm: output must have a stride per axis, got (1,) for the shape (1, 2, 4)");
  EXPECT_EQ(message([](auto& view) { view.device.type = DeviceType::cuda; }),
            "instance_norm: output must be on cpu, got cuda:0");
}

}  // namespace
}  // namespace ridgeline
