// Runs on the CPU, on a GPU, and in simulator/.
#include "ridgeline/sparse.h"

#include <numeric>
#include <random>

#include "buffer.h"
#include "core/text.h"
#include "sparse/packing.h"

namespace ridgeline {
namespace {

using sparse::kDTypeOf;

#ifdef RIDGELINE_SIMULATED
constexpr int kCards = 2;
#else
constexpr int kCards = 1;
#endif

std::vector<Device> devices() {
  std::vector<Device> all(1);
  all.reserve(1 + kCards);
  for (int index = 0; index < kCards; ++index) all.push_back({DeviceType::cuda, index});
  return all;
}

template <class T>
std::vector<T> narrowed(const std::vector<float>& values) {
  std::vector<T> result(values.size());
  std::ranges::transform(values, result.begin(), [](float value) { return narrow<T>(value); });
  return result;
}

template <class T>
std::vector<double> widened(const std::vector<T>& values) {
  std::vector<double> result(values.size());
  std::ranges::transform(values, result.begin(), [](T value) -> double {
    if constexpr (std::is_integral_v<T>) {
      return value;
    } else {
      return widen(value);
    }
  });
  return result;
}

struct Case {
  int64_t m, k, n;
  std::vector<float> weight, input;  // (m, k) and (n, k)

  /// Small integers, which every dtype holds and adds exactly, under a random mask.
  Case(int64_t rows, int64_t columns, int64_t tokens)
      : m(rows), k(columns), n(tokens), weight(m * k), input(n * k) {
    std::mt19937 random(m + k + n);
    const auto small = [&] { return static_cast<float>(random() % 9) - 4; };
    std::ranges::generate(input, small);
    for (int64_t group = 0; group < m * k; group += 4) {
      for (int kept = 0; kept < 2; ++kept) weight[group + random() % 4] = small();
    }
  }

  /// Shaped (n, m).
  std::vector<double> sums() const {
    std::vector<double> result(n * m);
    for (int64_t at = 0; at < n * m; ++at) {
      for (int64_t i = 0; i < k; ++i)
        result[at] += double{weight[at % m * k + i]} * input[at / m * k + i];
    }
    return result;
  }
};

template <class T>
class Operands {
 public:
  Operands(Device device, const Case& given)
      : device_(device),
        m_(given.m),
        k_(given.k),
        n_(given.n),
        packed_(device, sparse_packed_bytes(m_, k_, kDTypeOf<T>)),
        input_(device, narrowed<T>(given.input)) {
    Buffer<T> dense(device, narrowed<T>(given.weight));
    with_workspace(device, sparse_conversion_workspace(device), [&](const Context& context) {
      sparse_compress(dense.view(kDTypeOf<T>, {m_, k_}, {k_, 1}), weight(), context);
    });
  }

  SparseView weight() { return {packed_.data(), kDTypeOf<T>, m_, k_, device_}; }
  SparseLinearArgs args() { return {input_.view(kDTypeOf<T>, {n_, k_}, {k_, 1}), weight()}; }
  int algorithms() const { return sparse_algorithm_count(kDTypeOf<T>, device_); }

  /// Shaped (n, m), however it was stored.
  template <class Out = float>
  std::vector<double> linear(SparseLinearArgs args, const SparseOptions& options,
                             bool transposed = false) {
    constexpr DType kOut = std::is_same_v<Out, std::int32_t> ? DType::int32 : kDTypeOf<Out>;
    Buffer<Out> output(device_, n_ * m_);
    args.output = output.view(kOut, {n_, m_}, transposed ? Dims{1, n_} : Dims{m_, 1});
    with_workspace(device_, sparse_linear_workspace(args, options),
                   [&](const Context& context) { sparse_linear(args, options, context); });
    const std::vector<double> stored = widened(output.values());
    std::vector<double> result = stored;
    for (int64_t at = 0; transposed && at < n_ * m_; ++at)
      result[at] = stored[at % m_ * n_ + at / m_];
    return result;
  }

 private:
  Device device_;
  int64_t m_, k_, n_;
  Buffer<std::uint8_t> packed_;
  Buffer<T> input_;
};

template <class Visit>
void for_each_dtype(const Visit& visit) {
  for (const DType dtype :
       {DType::float16, DType::bfloat16, DType::float32, DType::int8, DType::float8_e4m3fn}) {
    SCOPED_TRACE(concat(dtype));
    sparse::with_element(dtype, visit);
  }
}

class Sparse : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (device_.type == DeviceType::cpu) return;
    if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
    if (!cuda::gpu(device_.index).has_ampere_instructions()) GTEST_SKIP() << "needs sm_80";
  }

  template <class T>
  void expect_every_algorithm_exact(const Case& given) {
    Operands<T> operands(device_, given);
    const std::vector<double> expected = given.sums();
    for (int algorithm = 0; algorithm <= operands.algorithms(); ++algorithm) {
      EXPECT_TRUE(operands.linear(operands.args(), {.algorithm = algorithm}) == expected)
          << given.m << "x" << given.k << ", " << given.n << " tokens, algorithm " << algorithm;
    }
  }

  template <class T>
  void expect_every_algorithm_within(const Case& given, double relative) {
    Operands<T> operands(device_, given);
    const std::vector<double> expected = given.sums();
    for (int algorithm = 1; algorithm <= operands.algorithms(); ++algorithm) {
      const std::vector<double> found = operands.linear(operands.args(), {.algorithm = algorithm});
      for (std::size_t at = 0; at < found.size(); ++at) {
        ASSERT_NEAR(found[at] / expected[at], 1, relative) << "algorithm " << algorithm;
      }
    }
  }

  Device device_ = GetParam();
};

TEST_P(Sparse, RaggedTiles) {
  for_each_dtype([&]<class T>(T) {
    for (const Case& given : {Case(3, 4, 1), Case(5, 0, 3), Case(5, 8, 0), Case(0, 8, 2),
                              Case(16, 20, 1), Case(70, 132, 11)}) {
      expect_every_algorithm_exact<T>(given);
    }
  });
}

TEST_P(Sparse, ManyTiles) {
  expect_every_algorithm_exact<BFloat16>({578, 80, 270});
  expect_every_algorithm_exact<Float8>({130, 144, 270});  // and a halved one
}

// Long enough for every ring of stages to wrap, and an odd number of blocks.
TEST_P(Sparse, LongRows) {
  for_each_dtype([&]<class T>(T) {
    if constexpr (!std::is_same_v<T, Half>) {
      expect_every_algorithm_exact<T>({16, 25 * sparse::BlockShape{sizeof(T)}.columns() - 12, 5});
    }
  });
}

TEST_P(Sparse, Float32KeepsMoreDigitsThanTf32) {
  Case given(8, 64, 3);
  std::mt19937 random(0);
  std::uniform_real_distribution<float> positive(0.5, 2);
  for (std::size_t i = 0; i < given.weight.size(); ++i)
    given.weight[i] = i % 4 < 2 ? positive(random) : 0;
  std::ranges::generate(given.input, [&] { return positive(random); });
  expect_every_algorithm_within<float>(given, 0x1p-14);
}

TEST_P(Sparse, Float32KeepsAnInfinityOutOfNaN) {
  Case given(2, 4, 1);
  given.weight = {1, 3, 0, 0, -1.99F, 3, 0, 0};
  given.input = {INFINITY, 1, 1, 1};
  expect_every_algorithm_exact<float>(given);
}

TEST_P(Sparse, Float8SumsOfOneSignStayAccurate) {
  Case given(2, 4096, 1);
  for (std::size_t i = 0; i < given.weight.size(); ++i) given.weight[i] = i % 2 == 0 ? 1.125F : 0;
  for (std::size_t i = 0; i < given.input.size(); ++i)
    given.input[i] = i % 64 == 0 ? 0.1015625F : 1.875F;
  expect_every_algorithm_within<Float8>(given, 2e-4);
}

TEST_P(Sparse, ScalesBiasAndActivationInEveryOutputOrder) {
  for (const Case& given : {Case(66, 32, 10), Case(67, 32, 9)}) {
    std::vector<float> per_row(given.m), per_token(given.n);
    std::iota(per_row.begin(), per_row.end(), -30.0F);
    std::iota(per_token.begin(), per_token.end(), 1.0F);
    Buffer<BFloat16> bias(device_, narrowed<BFloat16>(per_row));
    Buffer<float> row_scale(device_, per_row), token_scale(device_, per_token);
    Operands<std::int8_t> operands(device_, given);
    SparseLinearArgs args = operands.args();
    args.bias = bias.view(DType::bfloat16, {given.m}, {1});
    args.weight_scale = row_scale.view(DType::float32, {given.m}, {1});
    args.input_scale = token_scale.view(DType::float32, {given.n}, {1});

    std::vector<float> exact(given.n * given.m);
    const std::vector<double> sums = given.sums();
    for (std::size_t at = 0; at < exact.size(); ++at) {
      const double row = per_row[at % given.m];
      exact[at] = std::max(sums[at] * row * per_token[at / given.m] / 8 + row, 0.0);
    }
    const auto expect = [&]<class Out>(Out) {
      for (const bool transposed : {false, true}) {
        const auto found = operands.linear<Out>(args, {0.125, Activation::relu}, transposed);
        EXPECT_TRUE(found == widened(narrowed<Out>(exact))) << sizeof(Out) << " " << transposed;
      }
    };
    std::apply([&](auto... out) { (expect(out), ...); },
               std::tuple<float, Half, BFloat16, std::int8_t, std::int32_t>{});
  }
}

TEST_P(Sparse, QuantizesEachTokenByItsOwnPeak) {
  const auto expect = [&]<class T>(T, float limit) {
    Case given(6, 1100, 3);
    for (int token = 0; token < given.n; ++token)
      given.input[token * given.k + 500 * token] = -limit;
    Operands<T> operands(device_, given);
    for (std::size_t at = 0; at < given.input.size(); ++at) given.input[at] *= 1 << at / given.k;
    Buffer<Half> input(device_, narrowed<Half>(given.input));
    const SparseLinearArgs args{input.view(DType::float16, {given.n, given.k}, {given.k, 1}),
                                operands.weight()};
    EXPECT_EQ(operands.linear(args, {.quantize_input = true}), given.sums());
  };
  expect(std::int8_t{}, 127);
  expect(Float8{}, kFloat8Max);
}

TEST_P(Sparse, SearchReturnsAnAlgorithmAndTheProduct) {
  const Case given(4, 8, 2);
  Operands<float> operands(device_, given);
  Buffer<float> output(device_, given.m * given.n);
  SparseMatmulArgs args{operands.weight(), operands.args().input,
                        output.view(DType::float32, {4, 2}, {1, 4})};
  args.b.sizes = {8, 2};
  args.b.strides = {1, 8};
  with_workspace(device_, sparse_search_workspace(args, {}), [&](const Context& context) {
    const int best = sparse_search(args, {}, context);
    EXPECT_TRUE(best >= 1 && best <= operands.algorithms());
  });
  EXPECT_EQ(widened(output.values()), given.sums());
}

TEST_P(Sparse, RoundTripsThroughTheBitmask) {
  for_each_dtype([&]<class T>(T) {
    const Case given(67, 140, 0);
    Operands<T> operands(device_, given), other(device_, Case(67, 140, 1));
    Buffer<T> values(device_, 67 * 70), dense(device_, 67 * 140);
    Buffer<std::uint8_t> bitmask(device_, 67 * 18);
    const TensorView kept = values.view(kDTypeOf<T>, {67, 70}, {70, 1});
    const TensorView mask = bitmask.view(DType::uint8, {67, 18}, {18, 1});
    with_workspace(device_, sparse_conversion_workspace(device_), [&](const Context& context) {
      sparse_to_bitmask(operands.weight(), kept, mask, context);
      sparse_from_bitmask(kept, mask, other.weight(), context);
      sparse_to_dense(other.weight(), dense.view(kDTypeOf<T>, {67, 140}, {140, 1}), context);
    });
    EXPECT_TRUE(widened(dense.values()) == widened(given.weight));
  });
}

TEST_P(Sparse, NamesTheFirstCrowdedGroup) {
  Case given(70, 64, 1);
  for (const int at : {69 * 64 + 4, 66 * 64 + 40}) std::fill_n(&given.weight[at], 3, 1.0F);
  try {
    const Operands<Half> operands(device_, given);
    ADD_FAILURE() << "a matrix that is not 2:4 was compressed";
  } catch (const std::invalid_argument& error) {
    EXPECT_TRUE(std::string(error.what()).ends_with("row 66, column 40")) << error.what();
  }
}

INSTANTIATE_TEST_SUITE_P(On, Sparse, testing::ValuesIn(devices()), [](const auto& each) {
  return each.param.type == DeviceType::cpu ? "cpu" : concat("cuda", each.param.index);
});

}  // namespace
}  // namespace ridgeline
