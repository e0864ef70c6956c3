// Compiled once for each instruction set.
//
// The input is widened into panels, each a strip of tokens opposite one block's columns. A task
// then multiplies one band by one strip.
#include "cpu/parallel.h"
#include "sparse/cpu/column_lanes.h"
#include "sparse/cpu/epilogue.h"
#include "sparse/cpu/token_lanes.h"

namespace ridgeline::sparse {
namespace {

using namespace RIDGELINE_ISA;

template <class T, class Tile>
class Multiplication {
 public:
  Multiplication(const Product& product, float* scratch)
      : product_(product), blocks_(product.packing.blocks), scratch_(scratch) {}

  void run(ThreadPool* threads) const {
    const int64_t strips = ceil_div(product_.input.count, Tile::kTokens);
    const int64_t bands = product_.packing.bands;
    cpu::for_each_task(threads, strips * blocks_, kPanel,
                       [&](int64_t panel) { fill(panel / blocks_, panel % blocks_); });
    cpu::for_each_task(threads, strips * bands, blocks_ * Tile::kColumns * kBandRows,
                       [&](int64_t task) {
                         if (Tile::kBandByBand) return multiply(task / strips, task % strips);
                         multiply(task % bands, task / bands);
                       });
  }

 private:
  static constexpr int kPanel = Tile::kTokens * Tile::kColumns;

  float* panel(int64_t strip, int64_t block) const {
    return scratch_ + (strip * blocks_ + block) * kPanel;
  }

  int tokens_in(int64_t strip) const {
    return std::min<int64_t>(Tile::kTokens, product_.input.count - strip * Tile::kTokens);
  }

  void fill(int64_t strip, int64_t block) const {
    const int64_t first = block * Tile::kColumns;
    const int64_t columns = std::min<int64_t>(Tile::kColumns, product_.input.columns - first);
    float* to = panel(strip, block);
    std::fill_n(to, kPanel, 0.F);
    for (int t = 0; t < tokens_in(strip); ++t) {
      const T* from = product_.input.at<const T>(strip * Tile::kTokens + t) + first;
      for_each_vector<float>(
          columns, [&](int i, int count) { Tile::place(to, t, i, load(from + i, count)); });
    }
  }

  void multiply(int64_t band, int64_t strip) const {
    Tile tile(tokens_in(strip));
    for (int64_t block = 0; block < blocks_; ++block) {
      tile.add(product_.weight + product_.packing.offset(band, block), panel(strip, block));
    }
    const BandFinisher<Sum<T>> finisher(product_.epilogue, band);
    for (int t = 0; t < tokens_in(strip); ++t) {
      Sum<T> sums[kBandRows];
      tile.read(t, sums);
      finisher.finish(strip * Tile::kTokens + t, sums);
    }
  }

  const Product& product_;
  int64_t blocks_;
  float* scratch_;
};

template <class T, class Q>
void quantize_token(const T* from, Q* to, int64_t columns, float& scale) {
  Ints peaks{};
  for_each_vector<float>(columns, [&](int64_t i, int count) {
    const Ints magnitudes = Ints(load(from + i, count).raw) & INT32_MAX;
    peaks = magnitudes > peaks ? magnitudes : peaks;
  });
  Peak peak;
  for (int i = 0; i < kLanes<float>; ++i) peak = merge(peak, Peak{Words(peaks)[i]});
  const V divisor = scale = peak.scale<Q>();
  for_each_vector<float>(columns, [&](int64_t i, int count) {
    store(to + i, load(from + i, count) / divisor, count);
  });
}

}  // namespace

template <cpu::Isa kTarget>
void CpuKernels<kTarget>::multiply(const Product& product, int algorithm, float* scratch,
                                   ThreadPool* threads) {
  with_element(product.input.dtype, [&]<class T>(T) {
    if (algorithm == kColumnLanes) {
      Multiplication<T, ColumnLanes<T>>(product, scratch).run(threads);
    } else {
      Multiplication<T, TokenLanes<T>>(product, scratch).run(threads);
    }
  });
}

template <cpu::Isa kTarget>
void CpuKernels<kTarget>::quantize(const Quantization& job, ThreadPool* threads) {
  with_types(job, [&]<class T, class Q>(T, Q) {
    cpu::for_each_task(threads, job.from.count, job.from.columns, [&](int64_t token) {
      quantize_token(job.from.at<const T>(token), job.to.at<Q>(token), job.from.columns,
                     job.scales[token]);
    });
  });
}

template struct CpuKernels<kIsa>;

}  // namespace ridgeline::sparse
