// From one band's sums to stored results, a token at a time.
#pragma once

#include "cpu/activation.h"
#include "sparse/cpu/block.h"

namespace ridgeline::sparse::RIDGELINE_ISA {

template <class S>
class BandFinisher {
 public:
  using Sums = S[kBandRows];

  BandFinisher(const Epilogue& epilogue, int64_t band)
      : epilogue_(epilogue),
        first_row_(band * kBandRows),
        rows_(std::min<int64_t>(kBandRows, epilogue.rows - first_row_)) {
    for (int i = 0; i < rows_; ++i) {
      factors_[i] =
          static_cast<float>(epilogue.scale) * epilogue.row_scale.get(first_row_ + i, 1.F);
      biases_[i] = epilogue.bias.get(first_row_ + i, 0.F);
    }
  }

  void finish(int64_t token, Sums& sums) const {
    const float* scales = epilogue_.token_scale;
    const float factor = scales != nullptr ? scales[token * epilogue_.token_scale_stride] : 1;
    if constexpr (std::is_integral_v<S>) {
      if (epilogue_.dtype == DType::int32) return finish_integers(token, factor, sums);
    }
    float results[kBandRows];
    std::copy_n(sums, kBandRows, results);
    with_activation(epilogue_.activation, V(kLeakySlope), [&](auto activation) {
      for (int i = 0; i < rows_; i += kLanes<float>) {
        const V z = multiply_add(load(results + i) * factor, load(factors_ + i), load(biases_ + i));
        store(results + i, activation.value(z));
      }
    });
    with_element(epilogue_.dtype, [&]<class T>(T) {
      T narrowed[kBandRows];
      for (int i = 0; i < rows_; i += kLanes<float>) store(narrowed + i, load(results + i));
      write(token, narrowed);
    });
  }

 private:
  // float32 has too few digits for these. ReLU is their only activation.
  void finish_integers(int64_t token, double factor, Sums& sums) const {
    const S floor = epilogue_.activation == Activation::relu ? 0 : INT32_MIN;
    for (int i = 0; epilogue_.changes_sums() && i < rows_; ++i) {
      const double of_row = epilogue_.scale * epilogue_.row_scale.get(first_row_ + i, 1.0);
      const double bias = epilogue_.bias.get(first_row_ + i, 0.0);
      sums[i] = std::max(narrow<S>(sums[i] * factor * of_row + bias), floor);
    }
    write(token, sums);
  }

  template <class T>
  void write(int64_t token, const T (&results)[kBandRows]) const {
    const int64_t stride = epilogue_.row_stride;
    T* to =
        static_cast<T*>(epilogue_.output) + first_row_ * stride + token * epilogue_.token_stride;
    if (stride == 1) {
      std::copy_n(results, rows_, to);
    } else {
      for (int i = 0; i < rows_; ++i) to[i * stride] = results[i];
    }
  }

  const Epilogue& epilogue_;
  int64_t first_row_;
  int rows_;
  float factors_[kBandRows] = {}, biases_[kBandRows] = {};
};

}  // namespace ridgeline::sparse::RIDGELINE_ISA
