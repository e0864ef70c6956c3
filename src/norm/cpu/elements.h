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

/// A reduction sums `first`, and `first` times `second`.
template <class V>
struct Terms {
  V first, second;
};

/// Adds the first `count` lanes.
template <class V>
RIDGELINE_INLINE void accumulate(Sums<V>& sums, Terms<V> terms, int count) {
  const V first = terms.first.first(count);
  sums = {sums.first + first, multiply_add(first, terms.second.first(count), sums.second)};
}

template <class T, class Activate>
class ForwardElements {
 public:
  using A = Wide<T>;
  using V = Vector<A>;

  ForwardElements(const ForwardCall& call, Activate activation)
      : input_(static_cast<const T*>(call.input)),
        residual_(static_cast<const T*>(call.residual)),
        output_(static_cast<T*>(call.output)),
        mask_(call.mask),
        activation_(activation) {}

  Terms<V> terms(int64_t at, int count, const Coefficients<V>& c) const {
    const V d = load(input_ + at, count) - c.centre;
    return {d, d};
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
      V z = multiply_add(terms(at, count, c).first, c.scale, c.shift);
      if (residual_ != nullptr) {
        prefetch_at(residual_, at + ahead);
        z += load(residual_ + at, count);
        if (masks) writer.append(open_bits(z.raw), count);
      }
      store(output_ + at, activation_.value(z), count);
    });
    writer.flush();
  }

 private:
  const T *input_, *residual_;
  T* output_;
  std::uint8_t* mask_;
  Activate activation_;
};

template <class T, class Activate>
class BackwardElements {
 public:
  using A = Wide<T>;
  using V = Vector<A>;

  BackwardElements(const BackwardCall& call, Activate activation)
      : input_(static_cast<const T*>(call.input)),
        residual_(static_cast<const T*>(call.residual)),
        grad_output_(static_cast<const T*>(call.grad_output)),
        mask_(call.mask),
        grad_input_(static_cast<T*>(call.grad_input)),
        grad_residual_(static_cast<T*>(call.grad_residual)),
        frozen_(call.frozen),
        activation_(activation) {}

  Terms<V> terms(int64_t at, int count, const Coefficients<V>& c) const {
    const V d = load(input_ + at, count) - c.centre;
    V z = multiply_add(d, c.scale, c.shift);
    if (mask_ != nullptr) {
      z = V::from_bits(read_mask(mask_, at, count));
    } else if (residual_ != nullptr) {
      z += load(residual_ + at, count);
    }
    return {activation_.chain(z, load(grad_output_ + at, count)), d};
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
      const auto [dz, d] = terms(at, count, c);
      if (grad_residual_ != nullptr) store(grad_residual_ + at, dz, count);
      if (grad_input_ == nullptr) return;
      prefetch_at(grad_input_, at + ahead);
      const V through_statistics = frozen_ ? V(0) : multiply_add(d, c.gain, c.offset);
      store(grad_input_ + at, multiply_add(dz, c.scale, through_statistics), count);
    });
  }

 private:
  const T *input_, *residual_, *grad_output_;
  const std::uint8_t* mask_;
  T *grad_input_, *grad_residual_;
  bool frozen_;
  Activate activation_;
};

/// Calls `visit` with the pass's elements. Forward's reduction is the same for every activation.
template <class T, bool kReduces, class Pass, class Visit>
void with_elements(const Pass& pass, const Visit& visit) {
  using V = Vector<Wide<T>>;
  if constexpr (kReduces && !Pass::kBackward) {
    visit(ForwardElements<T, Identity<V>>(pass, {}));
  } else {
    with_activation(pass.activation, V(pass.negative_slope), [&]<class Activate>(Activate f) {
      visit(std::conditional_t<Pass::kBackward, BackwardElements<T, Activate>,
                               ForwardElements<T, Activate>>(pass, f));
    });
  }
}

}  // namespace ridgeline::norm::RIDGELINE_ISA
