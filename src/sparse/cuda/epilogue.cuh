// From sums to stored results, for both engines.
//
// A thread holds patches of two rows by two tokens, eight tokens apart: the tensor cores' order.
// The sums must stay in registers, so each step is a loop over all of them behind one branch.
#pragma once

#include <bit>

#include "core/activation.h"
#include "sparse/product.h"

namespace ridgeline::sparse {

inline constexpr int kPatchSums = 4;
inline constexpr int kPatchTokens = 8;

/// `Weight` is the sparse matrix's element type.
template <class Weight, int kSums>
class Finisher {
  using S = Sum<Weight>;

 public:
  /// `row` and `token` are those of the first sum. One along which stores are paired is even.
  RIDGELINE_INLINE Finisher(const Epilogue& epilogue, S (&sums)[kSums], int64_t row, int64_t token)
      : epilogue_(epilogue),
        sums_(sums),
        row_(row),
        token_(token),
        tokens_left_(
            std::min<int64_t>(epilogue.tokens - token, kSums / kPatchSums * kPatchTokens)) {}

  RIDGELINE_INLINE void run() {
    if (row_ >= epilogue_.rows || tokens_left_ <= 0) return;
    if constexpr (std::is_integral_v<S>) {
      if (epilogue_.dtype == DType::int32) return finish_integers();
    }
    scale_and_activate();
    const auto store_as = [&]<class T>(T) {
      store([](S sum) { return narrow<T>(as_float(sum)); });
    };
    if (epilogue_.dtype == DType::bfloat16) return store_as(BFloat16{});
    if (epilogue_.dtype == DType::float16) return store_as(Half{});
    if (sizeof(Weight) > 1 || epilogue_.dtype == DType::float32) return store_as(float{});
    if constexpr (sizeof(Weight) == 1) store_as(Weight{});
  }

 private:
  static RIDGELINE_INLINE float as_float(S bits) { return std::bit_cast<float>(bits); }

  /// Replaces each sum by `keep(sum * scales + bias)`, computed in A.
  template <class A, class Keep>
  RIDGELINE_INLINE void scale(const Keep& keep) {
    A factors[2], biases[2];
    RIDGELINE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int64_t row = std::min(row_ + r, epilogue_.rows - 1);
      factors[r] = static_cast<A>(epilogue_.scale) * epilogue_.row_scale.get<A>(row, 1);
      biases[r] = epilogue_.bias.get<A>(row, 0);
    }
    const auto apply = [&](const auto& of_token) {
      RIDGELINE_UNROLL
      for (int i = 0; i < kSums / 2; ++i) {
        const int patch = i / 2, t = i % 2;
        const A factor = of_token(patch * kPatchTokens + t);
        RIDGELINE_UNROLL
        for (int r = 0; r < 2; ++r) {
          S& sum = sums_[patch * kPatchSums + 2 * r + t];
          sum = keep(multiply_add(static_cast<A>(sum) * factor, factors[r], biases[r]));
        }
      }
    };
    if (epilogue_.token_scale == nullptr) return apply([](int) { return A{1}; });
    const float* first = epilogue_.token_scale + token_ * epilogue_.token_scale_stride;
    apply([&](int t) { return t < tokens_left_ ? first[t * epilogue_.token_scale_stride] : 0; });
  }

  // Leaves float32 bits in the sums.
  RIDGELINE_INLINE void scale_and_activate() {
    scale<float>([](float value) { return std::bit_cast<S>(value); });
    with_activation(epilogue_.activation, kLeakySlope, [&](auto activation) {
      RIDGELINE_UNROLL
      for (S& sum : sums_) sum = std::bit_cast<S>(activation.value(as_float(sum)));
    });
  }

  // float32 has too few digits for these. ReLU is their only activation.
  RIDGELINE_INLINE void finish_integers() {
    const S floor = epilogue_.activation == Activation::relu ? 0 : INT32_MIN;
    if (epilogue_.changes_sums()) {
      scale<double>([&](double value) { return std::max(narrow<S>(value), floor); });
    }
    store([](S sum) { return sum; });
  }

  template <class Convert>
  RIDGELINE_INLINE void store(const Convert& convert) {
    using T = decltype(convert(S{}));
    struct alignas(2 * sizeof(T)) Pair {
      T first, second;
    };
    const int64_t row_stride = epilogue_.row_stride, token_stride = epilogue_.token_stride;
    T* corner = static_cast<T*>(epilogue_.output) + row_ * row_stride + token_ * token_stride;
    const int tokens_left[2] = {tokens_left_, row_ + 1 < epilogue_.rows ? tokens_left_ : 0};
    const auto each_patch = [&](const auto& visit) {
      RIDGELINE_UNROLL
      for (int patch = 0; patch < kSums / kPatchSums; ++patch) {
        visit(sums_ + patch * kPatchSums, patch * kPatchTokens);
        corner += kPatchTokens * token_stride;
      }
    };
    const auto store_pair = [&](int64_t offset, S first, S second) {
      *reinterpret_cast<Pair*>(corner + offset) = {convert(first), convert(second)};
    };

    if (epilogue_.pairing == Pairing::rows) {
      each_patch([&](const S* patch, int t) {
        if (t < tokens_left_) store_pair(0, patch[0], patch[2]);
        if (t + 1 < tokens_left_) store_pair(token_stride, patch[1], patch[3]);
      });
    } else if (epilogue_.pairing == Pairing::tokens) {
      each_patch([&](const S* patch, int t) {
        if (t < tokens_left[0]) store_pair(0, patch[0], patch[1]);
        if (t < tokens_left[1]) store_pair(row_stride, patch[2], patch[3]);
      });
    } else {
      each_patch([&](const S* patch, int t) {
        RIDGELINE_UNROLL
        for (int i = 0; i < kPatchSums; ++i) {
          if (t + i % 2 >= tokens_left[i / 2]) continue;
          corner[i / 2 * row_stride + i % 2 * token_stride] = convert(patch[i]);
        }
      });
    }
  }

  const Epilogue& epilogue_;
  S (&sums_)[kSums];
  int64_t row_, token_;
  int tokens_left_;
};

}  // namespace ridgeline::sparse
