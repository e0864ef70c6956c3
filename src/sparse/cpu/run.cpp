// The input is widened into strips of a few tokens, with a column's tokens side by side. Each
// stored weight then scales one short vector, which its code selects.
#include "sparse/cpu/run.h"

#include <cstring>

#include "cpu/parallel.h"
#include "sparse/epilogue.h"

namespace ridgeline::sparse {
namespace {

constexpr int kNarrow = 4, kWide = 32;

using Lanes = float __attribute__((vector_size(16)));
constexpr int kLanes = sizeof(Lanes) / sizeof(float);

template <class T, int kWidth>
class Strips {
 public:
  Strips(const Product& product, void* scratch)
      : product_(product),
        columns_(product.packing.blocks * kBlock.columns()),
        values_(static_cast<float*>(scratch)) {}

  void run(ThreadPool* threads) const {
    const int64_t strips = ceil_div(product_.input.count, kWidth);
    const int64_t bands = product_.packing.bands;
    cpu::for_each_task(threads, strips, columns_ * kWidth, [&](int64_t strip) { fill(strip); });
    cpu::for_each_task(threads, strips * bands, columns_ * kBandRows,
                       [&](int64_t task) { multiply(task % bands, task / bands); });
  }

 private:
  static constexpr BlockShape kBlock{sizeof(T)};
  using RowSums = Sum<T>[kWidth];

  float* column(int64_t strip, int64_t index) const {
    return values_ + (strip * columns_ + index) * kWidth;
  }

  void fill(int64_t strip) const {
    const Tokens& input = product_.input;
    std::fill_n(column(strip, 0), columns_ * kWidth, 0.0F);
    for (int t = 0; t < std::min<int64_t>(kWidth, input.count - strip * kWidth); ++t) {
      const T* token = input.at<const T>(strip * kWidth + t);
      for (int64_t i = 0; i < input.columns; ++i) column(strip, i)[t] = widen(token[i]);
    }
  }

  // One block's int8 products add up to 2^20 at most, so float32 holds them exactly.
  static void add_row(const std::byte* block, int row, const float* columns, RowSums& sums) {
    Lanes partial[kWidth / kLanes] = {};
    for (int quad = 0; quad < kBlock.columns() / kQuadColumns; ++quad) {
      const QuadPlace place = place_in_block(kBlock, row, quad);
      const auto* values = reinterpret_cast<const T*>(block + place.values);
      const unsigned codes = *reinterpret_cast<const std::uint16_t*>(block + place.codes);
      RIDGELINE_UNROLL
      for (int i = 0; i < 2 * kQuadGroups; ++i) {
        const int index = quad * kQuadColumns + i / 2 * kGroupColumns + (codes >> 2 * i & 3);
        const auto* tokens = reinterpret_cast<const Lanes*>(columns + index * kWidth);
        const float value = widen(values[i]);
        RIDGELINE_UNROLL
        for (int v = 0; v < kWidth / kLanes; ++v) partial[v] += value * tokens[v];
      }
    }
    float added[kWidth];
    std::memcpy(added, partial, sizeof(added));
    for (int t = 0; t < kWidth; ++t) sums[t] = add_sums(sums[t], static_cast<Sum<T>>(added[t]));
  }

  void multiply(int64_t band, int64_t strip) const {
    const int rows = std::min<int64_t>(kBandRows, product_.epilogue.rows - band * kBandRows);
    RowSums sums[kBandRows] = {};
    for (int64_t index = 0; index < product_.packing.blocks; ++index) {
      const std::byte* block = product_.weight + product_.packing.offset(band, index);
      const float* columns = column(strip, index * kBlock.columns());
      for (int row = 0; row < rows; ++row) add_row(block, row, columns, sums[row]);
    }
    for (int row = 0; row < rows; row += 2) {
      for (int t = 0; t < std::min(kPatchTokens, kWidth); t += 2) {
        Sum<T> patches[ceil_div(kWidth, kPatchTokens) * kPatchSums];
        for (int i = 0; i < std::ssize(patches); ++i) {
          patches[i] = sums[row + i / 2 % 2][i / kPatchSums * kPatchTokens + t + i % 2];
        }
        finish(product_.epilogue, patches, band * kBandRows + row, strip * kWidth + t);
      }
    }
  }

  const Product& product_;
  int64_t columns_;
  float* values_;
};

}  // namespace

int cpu_algorithm(int64_t tokens, int algorithm) {
  return algorithm != 0 ? algorithm : tokens <= 2 * kNarrow ? 1 : 2;
}

int64_t cpu_scratch_bytes(const Packing& packing, int64_t tokens) {
  return round_up(tokens, kWide) * packing.blocks * packing.block.columns() * sizeof(float);
}

void run_on_cpu(const Product& product, int algorithm, void* scratch, ThreadPool* threads) {
  with_element(product.input.dtype, [&]<class T>(T) {
    if (algorithm == 1) return Strips<T, kNarrow>(product, scratch).run(threads);
    Strips<T, kWide>(product, scratch).run(threads);
  });
}

void quantize_on_cpu(const Quantization& job, ThreadPool* threads) {
  with_types(job, [&]<class T, class Q>(T, Q) {
    const int64_t columns = job.from.columns;
    cpu::for_each_task(threads, job.from.count, columns, [&](int64_t token) {
      const T* from = job.from.at<const T>(token);
      Q* to = job.to.at<Q>(token);
      Peak peak;
      for (int64_t i = 0; i < columns; ++i) peak = merge(peak, Peak::of(widen(from[i])));
      const float scale = job.scales[token] = peak.scale<Q>();
      for (int64_t i = 0; i < columns; ++i) to[i] = narrow<Q>(widen(from[i]) / scale);
    });
  });
}

}  // namespace ridgeline::sparse
