// Forward. A few threads own a row and keep it in registers, so it is read once.
#pragma once

#include "row_norm/cuda/access.cuh"

namespace ridgeline::row_norm {

enum class Form : std::uint8_t {
  plain,    // at most an add, a weight and a bias, which needs the fewest registers
  fused,    // any operand and activation
  batched,  // also any width: the row is taken some units at a time, and read again for each sum
};

/// A thread past the end of its row, or past the last row, repeats the work of the last. That keeps
/// branches out of the arithmetic.
template <class Access, int kUnits, Form kForm>
class ForwardRow {
 public:
  static constexpr bool kFused = kForm != Form::plain, kLong = kForm == Form::batched;
  using A = typename Access::A;
  using Unit = typename Access::Unit;
  using Index = typename Access::Index;

  __device__ __forceinline__ ForwardRow(const ForwardCall& call, const Access& access,
                                        const Plan& plan)
      : call_(call), access_(access), plan_(plan), lane_(plan.lanes) {
    row_ = min(int64_t{blockIdx.x} * lane_.groups + lane_.group, call.rows - 1);
  }

  __device__ __forceinline__ void run() {
    __shared__ A exchange[3 * kMostThreads];
    if (!kLong) load_sum();
    const A share = static_cast<A>(call_.share);

    A centre[1] = {}, sums[2] = {};
    if (call_.centred) {
      for_each_batch([&] { add_up(centre[0], [&](A x) { return x; }); });
      cuda::sum_lanes(centre, plan_.lanes, exchange);
      centre[0] *= share;
      // The first sum mends the mean's rounding, which would show in a row of equal values.
      for_each_batch([&] {
        for_each_held([&](int k) { Unit::each([&](int i) { held_[k][i] -= centre[0]; }); });
        add_up(sums[0], [&](A distance) { return distance; });
        add_up(sums[1], [&](A distance) { return distance * distance; });
      });
      cuda::sum_lanes(sums, plan_.lanes, exchange + kMostThreads);
    } else {
      A squares[1] = {};
      for_each_batch([&] { add_up(squares[0], [&](A x) { return x * x; }); });
      cuda::sum_lanes(squares, plan_.lanes, exchange);
      sums[1] = squares[0];
    }
    const A correction = sums[0] * share;
    const A inverse = call_.invert(sums[1] * share - correction * correction);

    if (call_.inverse_deviation && lane_.index == 0) {
      *static_cast<A*>(call_.line(call_.inverse_deviation, row_).data) = inverse;
      if (call_.centred)
        *static_cast<A*>(call_.line(call_.mean, row_).data) = centre[0] + correction;
    }
    for_each_batch([&] {
      if (kLong && call_.sum) store(call_.sum);
      const A left = kLong ? centre[0] : 0, offset = -correction * inverse;
      for_each_held([&](int k) {
        Unit::each([&](int i) { held_[k][i] = (held_[k][i] - left) * inverse + offset; });
      });
      apply_parameters();
      store(call_.output);
    });
  }

 private:
  __device__ __forceinline__ Index own_unit(int k) const {
    return first_ + lane_.index + k * lane_.count;
  }
  __device__ __forceinline__ Index read_unit(int k) const {
    return min(own_unit(k), access_.units - 1);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_held(const Visit& visit) const {
#pragma unroll
    for (int k = 0; k < kUnits; ++k) visit(k);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_batch(const Visit& visit) {
    if constexpr (kLong) {
#pragma unroll 1
      for (first_ = 0; first_ < access_.units; first_ += kUnits * lane_.count) {
        load_sum();
        visit();
      }
    } else {
      visit();
    }
  }

  template <class Term>
  __device__ __forceinline__ void add_up(A& total, const Term& term) const {
    for_each_held([&](int k) {
      A sum = term(held_[k][0]);
#pragma unroll
      for (int i = 1; i < Access::kCount; ++i) {
        if (access_.has(own_unit(k), i)) sum += term(held_[k][i]);
      }
      if (own_unit(k) < access_.units) total += sum;
    });
  }

  __device__ __forceinline__ void load_sum() {
    constexpr Reuse kReuse = kLong ? Reuse::again : Reuse::never;
    typename Access::Raw inputs[kUnits], addends[kUnits];
    const auto fetch = [&](const Matrix& matrix, auto& raws) {
      const Table line = call_.line(matrix, row_);
      for_each_held([&](int k) { raws[k] = access_.template fetch<kReuse>(line, read_unit(k)); });
    };
    fetch(call_.input, inputs);
    if (call_.add) {
      fetch(call_.add, addends);
      for_each_held([&](int k) {
        held_[k] = Access::widen(inputs[k], call_.input.dtype);
        const Unit addend = Access::widen(addends[k], call_.add.dtype);
        Unit::each([&](int i) { held_[k][i] += addend[i]; });
      });
    } else {
      for_each_held([&](int k) { held_[k] = Access::widen(inputs[k], call_.input.dtype); });
    }
    if (kFused && call_.input_bias) add(call_.input_bias.columns());
    if (call_.add || call_.sum) {
      for_each_held([&](int k) { held_[k] = Access::rounded(held_[k], call_.sum_dtype); });
      if (!kLong && call_.sum) store(call_.sum);
    }
  }

  template <class Combine>
  __device__ __forceinline__ void combine(const Table& parameter, const Combine& with) {
    access_.with_loader(parameter, [&](const auto& load) {
      for_each_held([&](int k) {
        const Unit other = load(read_unit(k));
        Unit::each([&](int i) { held_[k][i] = with(held_[k][i], other[i]); });
      });
    });
  }

  __device__ __forceinline__ void add(const Table& terms) {
    combine(terms, [](A x, A term) { return x + term; });
  }

  __device__ __forceinline__ void multiply(const Table& factors, A offset) {
    combine(factors, [&](A x, A factor) { return x * (factor + offset); });
  }

  __device__ __forceinline__ void apply_parameters() {
    if (call_.weight) multiply(call_.weight.columns(), static_cast<A>(call_.weight_offset));
    if (call_.bias) add(call_.bias.columns());
    if constexpr (kFused) {
      if (call_.scale) multiply(call_.line(call_.scale, row_), static_cast<A>(call_.scale_offset));
      if (call_.shift) add(call_.line(call_.shift, row_));
      if (call_.activation == Activation::none) return;
      with_activator<A>(
          call_, [&](const auto& activate) { for_each_held([&](int k) { activate(held_[k]); }); });
    }
  }

  __device__ __forceinline__ void store(const Matrix& matrix) const {
    const Table line = call_.line(matrix, row_);
    for_each_held([&](int k) {
      if (own_unit(k) < access_.units) access_.store(line, own_unit(k), held_[k]);
    });
  }

  const ForwardCall& call_;
  const Access& access_;
  const Plan& plan_;
  Lane lane_;
  Index first_ = 0;
  int64_t row_;
  Unit held_[kUnits];
};

/// Two blocks leave a thread 64 registers. Turing's and Blackwell's code needs more.
template <class Access, int kUnits, Form kForm>
constexpr int kForwardBlocks = Access::kMixed || (kUnits == kHeld && kForm != Form::plain) ||
                                       cuda::kTarget < 80 || cuda::kTarget >= 100
                                   ? 1
                                   : 2;

template <class Access, int kUnits, Form kForm>
__global__ void __launch_bounds__(kMostThreads, kForwardBlocks<Access, kUnits, kForm>)
    normalise_rows(const __grid_constant__ ForwardCall call, const __grid_constant__ Access access,
                   const __grid_constant__ Plan plan) {
  prefetch_parameters(call);
  ForwardRow<Access, kUnits, kForm> row(call, access, plan);
  cuda::wait_for_previous_kernel();
  cuda::allow_next_kernel();
  row.run();
}

}  // namespace ridgeline::row_norm
