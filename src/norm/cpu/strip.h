// What forward and backward do with a strip: up to kStrip neighbouring elements, widened into
// buffers on the stack. Every step is a short loop that the compiler vectorises.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "core/activation.h"
#include "norm/passes.h"

namespace ridgeline::norm {

inline constexpr int kStrip = 256;

template <class A>
using Buffer = std::array<A, kStrip>;

/// The coefficients of a strip within one cell.
template <class A>
struct SameLanes {
  Coefficients<A> all;

  Coefficients<A> operator[](int /*lane*/) const { return all; }
};

/// The coefficients of a strip across cells.
template <class A>
struct OwnLanes {
  Buffer<A> centre, scale, shift, gain, offset;

  Coefficients<A> operator[](int i) const {
    return {centre[i], scale[i], shift[i], gain[i], offset[i]};
  }

  void set(int i, const Coefficients<A>& c) {
    centre[i] = c.centre;
    scale[i] = c.scale;
    shift[i] = c.shift;
    gain[i] = c.gain;
    offset[i] = c.offset;
  }
};

template <class T>
struct Strip {
  using A = Wide<T>;
  int64_t at;
  int size;

  /// The two terms to sum: `first`, and `first` times `second`.
  template <class Lanes>
  void terms(const ForwardPass<A>& pass, const Lanes& lanes, Buffer<A>& first,
             Buffer<A>& second) const {
    centre(pass, lanes, first);
    std::copy_n(first.begin(), size, second.begin());
  }

  template <class Lanes>
  void terms(const BackwardPass<A>& pass, const Lanes& lanes, Buffer<A>& dz, Buffer<A>& d) const {
    centre(pass, lanes, d);
    Buffer<A> z;
    if (pass.mask != nullptr) {
      for (int i = 0; i < size; ++i) z[i] = pass.mask[(at + i) / kPack] >> (at + i) % kPack & 1;
    } else {
      activation_input(pass, lanes, d, z);
    }
    const T* dy = static_cast<const T*>(pass.grad_output) + at;
    with_activation(pass.activation, static_cast<A>(pass.negative_slope), [&](auto activation) {
      for (int i = 0; i < size; ++i) dz[i] = activation.chain(z[i], widen(dy[i]));
    });
  }

  template <class Lanes>
  void apply(const ForwardPass<A>& pass, const Lanes& lanes) const {
    Buffer<A> z;
    centre(pass, lanes, z);
    activation_input(pass, lanes, z, z);
    if (pass.mask != nullptr) write_mask(pass.mask, z);
    with_activation(pass.activation, static_cast<A>(pass.negative_slope), [&](auto activation) {
      for (int i = 0; i < size; ++i) z[i] = activation.value(z[i]);
    });
    store(pass.output, z);
  }

  template <class Lanes>
  void apply(const BackwardPass<A>& pass, const Lanes& lanes) const {
    Buffer<A> dz;
    Buffer<A> d;
    terms(pass, lanes, dz, d);
    if (pass.grad_residual != nullptr) store(pass.grad_residual, dz);
    if (pass.grad_input == nullptr) return;
    for (int i = 0; i < size; ++i) dz[i] *= lanes[i].scale;
    if (!pass.frozen) {
      for (int i = 0; i < size; ++i) dz[i] += d[i] * lanes[i].gain + lanes[i].offset;
    }
    store(pass.grad_input, dz);
  }

 private:
  static constexpr int kPack = kPackBytes / sizeof(T);

  template <class Lanes>
  void centre(const Call& call, const Lanes& lanes, Buffer<A>& d) const {
    const T* x = static_cast<const T*>(call.input) + at;
    for (int i = 0; i < size; ++i) d[i] = widen(x[i]) - lanes[i].centre;
  }

  template <class Lanes>
  void activation_input(const Call& call, const Lanes& lanes, const Buffer<A>& d,
                        Buffer<A>& z) const {
    for (int i = 0; i < size; ++i) z[i] = multiply_add(d[i], lanes[i].scale, lanes[i].shift);
    if (call.residual == nullptr) return;
    const T* residual = static_cast<const T*>(call.residual) + at;
    for (int i = 0; i < size; ++i) z[i] += widen(residual[i]);
  }

  void store(void* tensor, const Buffer<A>& values) const {
    T* out = static_cast<T*>(tensor) + at;
    for (int i = 0; i < size; ++i) out[i] = narrow<T>(values[i]);
  }

  // The mask starts cleared. A byte at either end may be shared with another thread's strip.
  void write_mask(std::uint8_t* mask, const Buffer<A>& z) const {
    for (int i = 0; i < size;) {
      const int first = static_cast<int>((at + i) % kPack);
      const int count = std::min(kPack - first, size - i);
      std::uint8_t bits = 0;
      for (int k = 0; k < count; ++k) bits |= int{is_open(z[i + k])} << (first + k);
      std::uint8_t& byte = mask[(at + i) / kPack];
      if (count == kPack) {
        byte = bits;
      } else {
        std::atomic_ref(byte).fetch_or(bits, std::memory_order_relaxed);
      }
      i += count;
    }
  }
};

}  // namespace ridgeline::norm
