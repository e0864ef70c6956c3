// How a warp takes one step's operands from shared memory into registers, and multiplies them.
#pragma once

#include <cfloat>

#include "cuda/ptx/mma.cuh"
#include "cuda/reduce.cuh"
#include "sparse/cuda/sums.cuh"

namespace ridgeline::sparse {

/// The types that the instruction takes as they are stored.
template <class T>
struct NativeFragments {
  static constexpr int kSteps = kBlockSteps;

  struct Weights {
    uint4 values;
    std::uint32_t codes;
  };

  static __device__ __forceinline__ Weights load_weights(const std::byte* block, int step) {
    const int lane = threadIdx.x % cuda::kWarp;
    const int line = thread_in_group() / cuda::kWarp * kWarpRows + lane % kWarpRows;
    const int offset = BlockShape{sizeof(T)}.value_chunk(line, 2 * step + lane / kWarpRows);
    return {cuda::load_matrices(block + offset), load_codes<T>(block, step)};
  }

  static __device__ __forceinline__ uint4 load_tokens(const std::byte* panel, int first, int step) {
    const int lane = threadIdx.x % cuda::kWarp;
    return cuda::load_matrices(
        panel + BlockShape{sizeof(T)}.panel_chunk(first + lane % 8, 4 * step + lane / 8));
  }

  template <int kStep>
  static __device__ __forceinline__ void multiply(Sum<T>* sums, const Weights& weights,
                                                  uint4 tokens) {
    if constexpr (std::is_same_v<T, Float8>) {
      // The tensor cores may add float8 products with 14 bits only, so each step starts from zero.
      float step_sums[kPatchSums] = {};
      cuda::warp_multiply<T, 0>(step_sums, weights.values, tokens, weights.codes);
      for (int i = 0; i < kPatchSums; ++i) sums[i] += step_sums[i];
    } else {
      cuda::warp_multiply<T, kSelector<T, kStep>>(sums, weights.values, tokens, weights.codes);
    }
  }
};

__device__ __forceinline__ uint4 joined(const std::uint32_t (&words)[4]) {
  return {words[0], words[1], words[2], words[3]};
}

/// Where float8 has no instruction: float16 holds it exactly, and adds with all digits.
struct AsHalves {
  using Element = Float8;
  std::uint32_t words[4];

  __device__ __forceinline__ void set(int word, const std::byte* pair) {
    words[word] = cuda::widen_float8_pair(*reinterpret_cast<const std::uint16_t*>(pair));
  }

  template <int kLanes>
  __device__ __forceinline__ void times(const AsHalves& b, std::uint32_t codes, float* sums) const {
    cuda::warp_multiply<Half, kLanes>(sums, joined(words), joined(b.words), codes);
  }
};

/// The hardware's float32 mode is only 1:2. So each value becomes two bfloat16, and of the four
/// products the smallest is dropped: 14 good bits, where TF32 has 11.
struct AsTwoBFloats {
  using Element = float;
  std::uint32_t high[4], low[4];

  // The high part is finite and cut towards zero. So both parts have one sign, and an infinity
  // meets neither a zero nor its opposite that the plain product would not have met.
  __device__ __forceinline__ void set(int word, const std::byte* pair) {
    high[word] = low[word] = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float value = reinterpret_cast<const float*>(__builtin_assume_aligned(pair, 8))[i];
      const BFloat16 cut{static_cast<std::uint16_t>(
          std::bit_cast<std::uint32_t>(fminf(fmaxf(value, -FLT_MAX), FLT_MAX)) >> 16)};
      high[word] |= std::uint32_t{cut.bits} << 16 * i;
      low[word] |= std::uint32_t{narrow<BFloat16>(value - widen(cut)).bits} << 16 * i;
    }
  }

  template <int kLanes>
  __device__ __forceinline__ void times(const AsTwoBFloats& b, std::uint32_t codes,
                                        float* sums) const {
    const auto add = [&](const auto& mine, const auto& theirs) {
      cuda::warp_multiply<BFloat16, kLanes>(sums, joined(mine), joined(theirs), codes);
    };
    add(low, b.high);
    add(high, b.low);
    add(high, b.high);
  }
};

/// The types that go through a 16-bit instruction. A lane picks its pairs of elements one by one.
template <class Converted>
struct ConvertedFragments {
  using T = typename Converted::Element;
  static constexpr int kStepColumns = 32;
  static constexpr int kSteps = BlockShape{sizeof(T)}.columns() / kStepColumns;

  struct Weights {
    Converted values;
    std::uint32_t codes;
  };

  static __device__ __forceinline__ Weights load_weights(const std::byte* block, int step) {
    constexpr BlockShape kShape{sizeof(T)};
    const int row = thread_in_group() / 4 * 2, pair = threadIdx.x % 4;
    Weights weights{};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const QuadPlace place = place_in_block(kShape, row + word % 2, 2 * step + word / 2);
      weights.values.set(word, block + place.values + 2 * pair * sizeof(T));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const QuadPlace place = place_in_block(kShape, row + r, step / 2 * 4 + pair);
      weights.codes |= std::uint32_t{*reinterpret_cast<const std::uint16_t*>(block + place.codes)}
                       << 16 * r;
    }
    return weights;
  }

  static __device__ __forceinline__ Converted load_tokens(const std::byte* panel, int first,
                                                          int step) {
    constexpr BlockShape kShape{sizeof(T)};
    const unsigned lane = threadIdx.x % cuda::kWarp;
    Converted tokens;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const unsigned byte = (step * kStepColumns + 8 * word + lane % 4 * 2) * sizeof(T);
      tokens.set(word, panel + kShape.panel_chunk(first + lane / 4, byte / kShape.chunk_bytes()) +
                           byte % kShape.chunk_bytes());
    }
    return tokens;
  }

  template <int kStep>
  static __device__ __forceinline__ void multiply(float* sums, const Weights& weights,
                                                  const Converted& tokens) {
    weights.values.template times<kStep % 2>(tokens, weights.codes, sums);
  }
};

template <class T>
struct Fragments : NativeFragments<T> {};

template <>
struct Fragments<float> : ConvertedFragments<AsTwoBFloats> {};

// Hopper and sm_100 accept the float8 instruction, but emulate it, and spill registers doing so.
#if __CUDA_ARCH__ != 890 && __CUDA_ARCH__ < 1200
template <>
struct Fragments<Float8> : ConvertedFragments<AsHalves> {};
#endif

}  // namespace ridgeline::sparse
