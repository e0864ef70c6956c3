// What forward and backward do with a vector of neighbouring elements.
//
// Each struct copies its pointers out of the call, so that no store can seem to change them.
#pragma once

#include "cpu/activation.h"
#include "norm/cpu/mask.h"
#include "norm/passes.h"

namespace ridgeline::norm::RIDGELINE_ISA {

using namespace cpu::RIDGELINE_ISA;

/// How many elements ahead memory is asked for. On Zen 5 a step takes 10 to 30% longer without.
template <class T>
inline constexpr int64_t kPrefetch = 4096 / sizeof(T);

/// On x86-64 the baseline is only a fallback, for processors from before 2013.
#ifdef __x86_64__
inline constexpr bool kIsTuned = kIsa != cpu::Isa::baseline;
#else
inline constexpr bool kIsTuned = true;
#endif

/// An activation that is compiled in. The others share kernels that choose for each vector.
template <Activation kActivation>
using Fixed = std::integral_constant<Activation, kActivation>;

/// The lanes of a vector that count. Only the kernels that choose their activation know masks.
template <class A, class Activate>
class ValidLanes {
 public:
  using V = Vector<A>;
  static constexpr bool kMayMask = std::is_same_v<Activate, Activation>;

  RIDGELINE_INLINE ValidLanes(const Validity& valid, int64_t at)
      : masked_(kMayMask && valid), flags_(masked_ ? V::from_bits(valid.at(at).get()) : V(1)) {}

  /// With zeros in the padding.
  RIDGELINE_INLINE V operator()(V values) const {
    return masked_ ? V(flags_.raw != 0 ? values.raw : 0) : values;
  }

 private:
  bool masked_;
  V flags_;
};

template <class T, class Activate>
class ForwardElements {
 public:
  /// Whether a reduction with these is a masked one, which starts with `survey`.
  static constexpr bool kSurveys = ValidLanes<Wide<T>, Activate>::kMayMask;
  using A = Wide<T>;
  using V = Vector<A>;

  ForwardElements(const ForwardCall& call, Activate activation)
      : input_(static_cast<const T*>(call.input)),
        residual_(static_cast<const T*>(call.residual)),
        output_(static_cast<T*>(call.output)),
        mask_(call.mask),
        valid_(call.valid),
        activation_(activation) {}

  /// Adds the first `count` lanes.
  void add(Sums<V>& sums, int64_t at, int count, const Coefficients<V>& c) const {
    const V d = Valid(valid_, at)(load(input_ + at, count) - c.centre).first(count);
    sums = {sums.first + d, multiply_add(d, d, sums.second)};
  }

  /// Counts the valid values in `first`, and leaves the latest in `second`, as a centre.
  void survey(Sums<V>& found, int64_t at, int count) const {
    const V ones = Valid(valid_, at)(1).first(count);
    found = {found.first + ones, ones.raw != 0 ? load(input_ + at, count).raw : found.second.raw};
  }

  void prefetch(int64_t at) const { prefetch_at(input_, at); }

  /// `lanes(i)` has the coefficients of the vector at `begin + i`.
  template <class Lanes>
  void apply(int64_t begin, int64_t size, int64_t ahead, const Lanes& lanes) const {
    const bool masks = mask_ != nullptr;
    MaskWriter writer(mask_, masks ? begin : 0);
    for_each_vector<A>(size, [&](int64_t i, int count) {
      const int64_t at = begin + i;
      prefetch(at + ahead);
      prefetch_at(output_, at + ahead);
      const Coefficients<V>& c = lanes(i);
      V z = multiply_add(load(input_ + at, count) - c.centre, c.scale, c.shift);
      if (residual_ != nullptr) {
        prefetch_at(residual_, at + ahead);
        z += load(residual_ + at, count);
        if (masks) writer.append(open_bits(z.raw), count);
      }
      with_norm_activation(activation_, c.slope, [&](auto f) { z = f.value(z); });
      store(output_ + at, Valid(valid_, at)(z), count);
    });
    writer.flush();
  }

 private:
  using Valid = ValidLanes<A, Activate>;

  const T *input_, *residual_;
  T* output_;
  std::uint8_t* mask_;
  Validity valid_;
  Activate activation_;
};

template <class T, class Activate>
class BackwardElements {
 public:
  static constexpr bool kSurveys = false;
  using A = Wide<T>;
  using V = Vector<A>;

  BackwardElements(const BackwardCall& call, Activate activation)
      : input_(static_cast<const T*>(call.input)),
        residual_(static_cast<const T*>(call.residual)),
        grad_output_(static_cast<const T*>(call.grad_output)),
        mask_(call.mask),
        grad_input_(static_cast<T*>(call.grad_input)),
        grad_residual_(static_cast<T*>(call.grad_residual)),
        valid_(call.valid),
        frozen_(call.frozen),
        activation_(activation) {}

  template <class AnySums>
  void add(AnySums& sums, int64_t at, int count, const Coefficients<V>& c) const {
    const Valid valid(valid_, at);
    const auto [d, z, dy, dz] = undo_activation(at, count, c, valid);
    sums.dz += dz.first(count);
    sums.dz_d = multiply_add(dz.first(count), d.first(count), sums.dz_d);
    if constexpr (std::is_same_v<AnySums, ExtraGradientSums<V>>) {
      sums.d += d.first(count);
      sums.slope += valid(dy.raw * (z.raw > 0 ? 0 : z.raw)).first(count);
    }
  }

  void prefetch(int64_t at) const {
    prefetch_at(input_, at);
    prefetch_at(grad_output_, at);
  }

  template <class Lanes>
  void apply(int64_t begin, int64_t size, int64_t ahead, const Lanes& lanes) const {
    for_each_vector<A>(size, [&](int64_t i, int count) {
      const int64_t at = begin + i;
      prefetch(at + ahead);
      const Coefficients<V>& c = lanes(i);
      const Valid valid(valid_, at);
      const auto [d, z, dy, dz] = undo_activation(at, count, c, valid);
      if (grad_residual_ != nullptr) store(grad_residual_ + at, dz, count);
      if (grad_input_ == nullptr) return;
      prefetch_at(grad_input_, at + ahead);
      const V through_statistics = frozen_ ? V(0) : multiply_add(d, c.gain, c.offset);
      store(grad_input_ + at, valid(multiply_add(dz, c.scale, through_statistics)), count);
    });
  }

 private:
  using Valid = ValidLanes<A, Activate>;

  struct Values {
    V d, z, dy, dz;
  };

  Values undo_activation(int64_t at, int count, const Coefficients<V>& c,
                         const Valid& valid) const {
    const V d = load(input_ + at, count) - c.centre;
    V z = multiply_add(d, c.scale, c.shift);
    if (mask_ != nullptr) {
      z = V::from_bits(read_mask(mask_, at, count));
    } else if (residual_ != nullptr) {
      z += load(residual_ + at, count);
    }
    const V dy = load(grad_output_ + at, count);
    V dz = dy;
    with_norm_activation(activation_, c.slope, [&](auto f) { dz = f.chain(z, dy); });
    return {valid(d), z, dy, valid(dz)};
  }

  const T *input_, *residual_, *grad_output_;
  const std::uint8_t* mask_;
  T *grad_input_, *grad_residual_;
  Validity valid_;
  bool frozen_;
  Activate activation_;
};

/// Calls `visit` with the pass's elements. Forward's reduction is the same for every activation.
template <class T, bool kReduces, class Pass, class Visit>
void with_elements(const Pass& pass, const Visit& visit) {
  using enum Activation;
  const auto with = [&]<class Activate>(Activate activation) {
    visit(std::conditional_t<Pass::kBackward, BackwardElements<T, Activate>,
                             ForwardElements<T, Activate>>(pass, activation));
  };
  if (pass.valid) return with(pass.activation);
  if constexpr (kReduces && !Pass::kBackward) {
    with(Fixed<none>{});
  } else {
    // Extra sums and float64 are too rare, and GELU too slow, to gain from kernels of their own.
    if constexpr (kIsTuned && !Pass::kExtraSums && !std::is_same_v<T, double>) {
      if (pass.activation == none) return with(Fixed<none>{});
      if (pass.activation == relu) return with(Fixed<relu>{});
      if (pass.activation == leaky_relu) return with(Fixed<leaky_relu>{});
      if (pass.activation == silu) return with(Fixed<silu>{});
    }
    with(pass.activation);
  }
}

}  // namespace ridgeline::norm::RIDGELINE_ISA
