// V neighbouring elements that one thread moves in one access: a full 16 bytes, or one element.
#pragma once

#include "core/number.h"

namespace ridgeline::cuda {

template <class T>
inline constexpr int kFullPack = kPackBytes / sizeof(T);

/// Whether a load is the last use of its data, which may then leave the caches first.
enum class Reuse : std::uint8_t { again, never };

template <class T, int V>
struct Pack;

template <class T>
struct Pack<T, 1> {
  T value;

  template <Reuse>
  static __device__ __forceinline__ Pack load(const void* base, int64_t offset) {
    return {static_cast<const T*>(base)[offset]};
  }

  static __device__ __forceinline__ void store(void* base, int64_t offset,
                                               const Wide<T> (&values)[1]) {
    static_cast<T*>(base)[offset] = narrow<T>(values[0]);
  }

  __device__ __forceinline__ void keep_packed() {}

  __device__ __forceinline__ Wide<T> operator[](int) const { return widen(value); }
};

template <class T, int V>
struct Pack {
  static_assert(V == kFullPack<T>);
  uint4 words;

  template <Reuse kReuse>
  static __device__ __forceinline__ Pack load(const void* base, int64_t offset) {
    const auto* address = reinterpret_cast<const uint4*>(static_cast<const T*>(base) + offset);
    return {kReuse == Reuse::never ? __ldcs(address) : __ldcg(address)};
  }

  static __device__ __forceinline__ void store(void* base, int64_t offset,
                                               const Wide<T> (&values)[V]) {
    __stcs(reinterpret_cast<uint4*>(static_cast<T*>(base) + offset), of(values).words);
  }

  static __device__ __forceinline__ Pack of(const Wide<T> (&values)[V]) {
    return {{word(values, 0), word(values, 1), word(values, 2), word(values, 3)}};
  }

  /// Makes later reads widen the elements again. Keeping them widened takes twice the registers.
  __device__ __forceinline__ void keep_packed() {
    if constexpr (sizeof(T) == 2)
      asm("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
  }

  __device__ __forceinline__ Wide<T> operator[](int lane) const {
    const unsigned all[] = {words.x, words.y, words.z, words.w};
    if constexpr (std::is_same_v<T, double>) {
      return __hiloint2double(all[2 * lane + 1], all[2 * lane]);
    } else if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(all[lane]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(lane % 2 == 0 ? all[lane / 2] << 16 : all[lane / 2] & 0xffff0000U);
    } else {
      const auto& pair = reinterpret_cast<const __half2&>(all[lane / 2]);
      return lane % 2 == 0 ? __low2float(pair) : __high2float(pair);
    }
  }

 private:
  static __device__ __forceinline__ unsigned word(const Wide<T> (&values)[V], int i) {
    if constexpr (std::is_same_v<T, double>) {
      return i % 2 == 0 ? __double2loint(values[i / 2]) : __double2hiint(values[i / 2]);
    } else if constexpr (std::is_same_v<T, float>) {
      return __float_as_uint(values[i]);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
      return reinterpret_cast<const unsigned&>(pair);
    } else {
      const __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
      return reinterpret_cast<const unsigned&>(pair);
    }
  }
};

}  // namespace ridgeline::cuda
