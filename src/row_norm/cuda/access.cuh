// How a thread moves a unit.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "row_norm/plan.h"

namespace ridgeline::row_norm {

using cuda::Lane;
using cuda::Reuse;

template <class A, int N>
struct Values {
  A at[N];

  __device__ __forceinline__ A& operator[](int i) { return at[i]; }
  __device__ __forceinline__ const A& operator[](int i) const { return at[i]; }

  /// Calls `visit(i)` for each, unrolled.
  template <class Visit>
  static __device__ __forceinline__ void each(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < N; ++i) visit(i);
  }
};

/// Values one at a time, with any stride, alignment and mix of dtypes. Those of a unit lie `units`
/// apart, so that neighbouring threads access neighbouring columns.
template <class Wide>
struct Scattered {
  static constexpr int kCount = sizeof(Wide) == 8 ? kUnitOfDoubles : kUnit;
  static constexpr bool kMixed = true;
  using A = Wide;
  using Unit = Values<A, kCount>;
  using Raw = Unit;  // 16-bit values are in the low bits
  using Index = int64_t;

  explicit Scattered(int64_t width) : units(ceil_div(width, kCount)), width(width) {}

  Index units, width;

  __device__ __forceinline__ int64_t column(Index unit, int i) const { return unit + i * units; }
  __device__ __forceinline__ bool has(Index unit, int i) const { return column(unit, i) < width; }

  template <Reuse>
  __device__ __forceinline__ Raw fetch(const Table& line, Index unit) const {
    Raw raw{};
    if (is_wide(line.dtype)) {
      for_each<A>(line, unit, [&](int i, const A* value) { raw[i] = *value; });
    } else if constexpr (sizeof(A) == 4) {
      for_each<std::uint16_t>(line, unit,
                              [&](int i, const auto* bits) { raw[i] = __uint_as_float(*bits); });
    }
    return raw;
  }

  static __device__ __forceinline__ Unit widen(Raw raw, DType dtype) {
    with_short(dtype, [&]<class Short>(Short) {
      Unit::each([&](int i) {
        raw[i] = ridgeline::widen(Short{static_cast<std::uint16_t>(__float_as_uint(raw[i]))});
      });
    });
    return raw;
  }

  template <class Visit>
  __device__ __forceinline__ void with_loader(const Table& line, const Visit& visit) const {
    visit([&](Index unit) { return load(line, unit); });
  }
  __device__ __forceinline__ Unit load(const Table& line, Index unit) const {
    return widen(fetch<Reuse::again>(line, unit), line.dtype);
  }

  __device__ __forceinline__ void store(const Table& line, Index unit, const Unit& values) const {
    if (is_wide(line.dtype)) for_each<A>(line, unit, [&](int i, A* value) { *value = values[i]; });
    with_short(line.dtype, [&]<class Short>(Short) {
      for_each<Short>(line, unit, [&](int i, Short* value) { *value = narrow<Short>(values[i]); });
    });
  }

  static __device__ __forceinline__ Unit rounded(Unit values, DType dtype) {
    with_short(dtype, [&]<class Short>(Short) {
      Unit::each([&](int i) { values[i] = ridgeline::widen(narrow<Short>(values[i])); });
    });
    return values;
  }

 private:
  static __device__ __forceinline__ bool is_wide(DType dtype) {
    return sizeof(A) == 8 || dtype == DType::float32;
  }

  template <class Visit>
  static __device__ __forceinline__ void with_short(DType dtype, const Visit& visit) {
    if constexpr (sizeof(A) == 4) {
      if (dtype == DType::float16) visit(Half{});
      if (dtype == DType::bfloat16) visit(BFloat16{});
    }
  }

  /// Calls `visit(i, address)` for the values that the unit has.
  template <class T, class Visit>
  __device__ __forceinline__ void for_each(const Table& line, Index unit,
                                           const Visit& visit) const {
    T* value = static_cast<T*>(line.data) + unit * line.column_stride;
    const int64_t step = units * line.column_stride;
    Unit::each([&](int i) {
      if (has(unit, i)) visit(i, value);
      value += step;
    });
  }
};

using Eight = Values<float, kUnit>;

/// In shared memory, eight floats take two slots, `pitch` apart.
__device__ __forceinline__ Eight read_floats(const uint4* slot, int pitch) {
  return std::bit_cast<Eight>(Values<uint4, 2>{slot[0], slot[pitch]});
}

__device__ __forceinline__ void write_floats(uint4* slot, int pitch, const Eight& values) {
  const auto fours = std::bit_cast<Values<uint4, 2>>(values);
  slot[0] = fours[0];
  slot[pitch] = fours[1];
}

/// Eight values of a contiguous run. Parameters may be `Short` or float32, and with `kMixed` so may
/// large tensors. A unit is then four values from each half of the run, which keeps 16-byte
/// accesses to float32 coalesced.
template <class Short, bool kMixedTypes>
struct Packs {
  using A = float;
  using Unit = Eight;
  using Index = int;
  /// 16-bit values leave the second unused.
  using Raw = Values<uint4, 2>;
  static constexpr int kCount = kUnit;
  static constexpr bool kMixed = kMixedTypes;

  int units;

  __device__ __forceinline__ int column(int unit, int i) const {
    return 4 * four(unit, i / 4) + i % 4;
  }

  static __device__ __forceinline__ bool has(int /*unit*/, int /*i*/) { return true; }

  static __device__ __forceinline__ bool is_wide(DType large) {
    return kMixed && large == DType::float32;
  }

  /// Only starts the loads, so that several can be under way.
  template <Reuse kReuse>
  __device__ __forceinline__ Raw fetch(const Table& line, int unit) const {
    return fetch<kReuse>(line.data, unit, is_wide(line.dtype));
  }

  static __device__ __forceinline__ Unit widen(const Raw& raw, DType dtype) {
    return is_wide(dtype) ? std::bit_cast<Unit>(raw) : widen(raw[0]);
  }

  /// Calls `visit` with a function that loads a parameter's units, so that one branch serves many.
  template <class Visit>
  __device__ __forceinline__ void with_loader(const Table& line, const Visit& visit) const {
    if (line.dtype == DType::float32) {
      visit([&](int unit) {
        return std::bit_cast<Unit>(fetch<Reuse::again>(line.data, unit, true));
      });
    } else {
      visit([&](int unit) { return widen(fetch<Reuse::again>(line.data, unit, false)[0]); });
    }
  }

  __device__ __forceinline__ Unit load(const Table& line, int unit) const {
    Unit values;
    with_loader(line, [&](const auto& load_unit) { values = load_unit(unit); });
    return values;
  }

  __device__ __forceinline__ void store_floats(void* line, int unit, const Unit& values) const {
    const auto fours = std::bit_cast<Raw>(values);
    __stcs(static_cast<uint4*>(line) + four(unit, 0), fours[0]);
    __stcs(static_cast<uint4*>(line) + four(unit, 1), fours[1]);
  }

  __device__ __forceinline__ void store(const Table& line, int unit, const Unit& values) const {
    if (is_wide(line.dtype)) return store_floats(line.data, unit, values);
    const uint4 words = cuda::Pack<Short, kUnit>::of(values.at).words;
    if constexpr (kMixed) {
      __stcs(static_cast<uint2*>(line.data) + four(unit, 0), uint2{words.x, words.y});
      __stcs(static_cast<uint2*>(line.data) + four(unit, 1), uint2{words.z, words.w});
    } else {
      __stcs(static_cast<uint4*>(line.data) + unit, words);
    }
  }

  static __device__ __forceinline__ Unit rounded(const Unit& values, DType dtype) {
    return is_wide(dtype) ? values : widen(cuda::Pack<Short, kUnit>::of(values.at).words);
  }

  /// Starts to copy a unit into its slot or slots of shared memory.
  __device__ __forceinline__ void stage(uint4* slot, int pitch, const Table& line, int unit) const {
    const auto* whole = static_cast<const uint4*>(line.data);
    if (is_wide(line.dtype)) {
      cuda::copy_async(slot, whole + four(unit, 0));
      cuda::copy_async(slot + pitch, whole + four(unit, 1));
    } else if constexpr (kMixed) {
      const auto* halves = static_cast<const uint2*>(line.data);
      cuda::copy_value_async(reinterpret_cast<uint2*>(slot), halves + four(unit, 0));
      cuda::copy_value_async(reinterpret_cast<uint2*>(slot) + 1, halves + four(unit, 1));
    } else {
      cuda::copy_async(slot, whole + unit);
    }
  }

  static __device__ __forceinline__ Unit read(const uint4* slot, int pitch, bool wide) {
    return wide ? read_floats(slot, pitch) : widen(*slot);
  }

 private:
  /// The number in the run of a unit's first or second four values.
  __device__ __forceinline__ int four(int unit, int half) const {
    return kMixed ? unit + half * units : 2 * unit + half;
  }

  template <Reuse kReuse>
  __device__ __forceinline__ Raw fetch(const void* line, int unit, bool wide) const {
    const auto read = [](const auto* from) {
      return kReuse == Reuse::never ? __ldcs(from) : __ldg(from);
    };
    Raw raw;
    if (wide) {
      raw[0] = read(static_cast<const uint4*>(line) + four(unit, 0));
      raw[1] = read(static_cast<const uint4*>(line) + four(unit, 1));
    } else if constexpr (kMixed) {
      const uint2 first = read(static_cast<const uint2*>(line) + four(unit, 0));
      const uint2 second = read(static_cast<const uint2*>(line) + four(unit, 1));
      raw[0] = {first.x, first.y, second.x, second.y};
    } else {
      raw[0] = read(static_cast<const uint4*>(line) + unit);
    }
    return raw;
  }

  static __device__ __forceinline__ Unit widen(uint4 words) {
    Unit values;
    Unit::each([&](int i) { values[i] = cuda::Pack<Short, kUnit>{words}[i]; });
    return values;
  }
};

/// Kernels need the parameters only after their first sums, and would then wait for memory again.
/// A hint is safe even before the previous kernel has finished.
__device__ __forceinline__ void prefetch_parameters(const Problem& call) {
  constexpr int kLineValues = 32;
  if (blockIdx.x > 0) return;
#pragma unroll 1
  for (int64_t column = threadIdx.x * kLineValues; column < call.width;
       column += blockDim.x * kLineValues) {
    for (const Matrix* matrix : {&call.weight, &call.bias, &call.input_bias}) {
      const auto* values = static_cast<const std::uint16_t*>(matrix->data);
      if (*matrix) cuda::prefetch_to_l2(values + column * slots_of(*matrix));
    }
  }
}

/// The parameters of one unit of columns.
template <class Access>
struct Parameters {
  using A = typename Access::A;
  using Unit = typename Access::Unit;

  __device__ __forceinline__ Parameters(const Problem& call, const Access& access,
                                        typename Access::Index unit)
      : call(call), access(access), unit(unit) {
    own.gain = factors(call.weight, 0, call.weight_offset);
    own.offset = terms(call.bias, 0);
    input_bias = terms(call.input_bias, 0);
  }

  __device__ __forceinline__ Unit scales(int64_t row) const {
    return factors(call.scale, row, call.scale_offset);
  }

  /// With this row's scale and shift.
  __device__ __forceinline__ Affine<Unit> modulated(int64_t row) const {
    Affine<Unit> all{scales(row), terms(call.shift, row)};
    Unit::each([&](int i) {
      all.offset[i] += own.offset[i] * all.gain[i];
      all.gain[i] *= own.gain[i];
    });
    return all;
  }

  const Problem& call;
  const Access& access;
  typename Access::Index unit;
  Affine<Unit> own;
  Unit input_bias;

 private:
  __device__ __forceinline__ Unit terms(const Matrix& matrix, int64_t row) const {
    return matrix ? access.load(call.line(matrix, row), unit) : Unit{};
  }

  __device__ __forceinline__ Unit factors(const Matrix& matrix, int64_t row, double offset) const {
    Unit values = terms(matrix, row);
    Unit::each([&](int i) { values[i] += matrix ? static_cast<A>(offset) : 1; });
    return values;
  }
};

/// Calls `visit` with a function that activates a unit in place.
template <class A, class Visit>
__device__ __forceinline__ void with_activator(const Problem& call, const Visit& visit) {
  with_norm_activation(call.activation, static_cast<A>(call.negative_slope), [&](auto function) {
    visit([&](auto& z) { z.each([&](int i) { z[i] = function.value(z[i]); }); });
  });
}

/// Takes `grad` from the activation's output back to its input, `z`.
template <class A, int N>
__device__ __forceinline__ void through_activation(const Problem& call, const Values<A, N>& z,
                                                   Values<A, N>& grad) {
  with_norm_activation(call.activation, static_cast<A>(call.negative_slope), [&](auto function) {
    z.each([&](int i) { grad[i] = function.chain(z[i], grad[i]); });
  });
}

}  // namespace ridgeline::row_norm
