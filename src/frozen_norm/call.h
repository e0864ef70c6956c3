// Frozen batch norm as kernels see it. All large tensors are dense arrays [outer][channels][inner].
#pragma once

#include "core/activation.h"
#include "core/divisor.h"
#include "core/table.h"
#include "cpu/isa.h"
#include "ridgeline/context.h"

namespace ridgeline::frozen {

/// The elements whose gates share a byte of the mask.
inline constexpr int kQuad = 4;

struct Call {
  bool backward = false;
  int64_t size = 0;
  Divisor channels, inner;
  /// The input, the residual and the output. In backward their gradients, which flow the other way.
  Table input, residual, output;
  std::uint8_t* mask = nullptr;
  /// Each quad is aligned, and lies in one channel or in four that follow each other.
  bool quads = false;
  Activation activation = Activation::none;
  double negative_slope = 0, eps = 0;
  /// The gains, then the offsets. Forward writes them from the four tables.
  void* coefficients = nullptr;
  Table weight, bias, mean, variance;

  template <class A>
  RIDGELINE_INLINE void write_coefficients(int64_t channel) const {
    const A gain =
        weight.get<A>(0, channel) / std::sqrt(variance.get<A>(0, channel) + static_cast<A>(eps));
    static_cast<A*>(coefficients)[channel] = gain;
    static_cast<A*>(coefficients)[channels + channel] =
        bias.get<A>(0, channel) - mean.get<A>(0, channel) * gain;
  }

  /// The activation, where it is closed. That serves both its value and its gradient.
  template <class A>
  RIDGELINE_INLINE A closed(A value) const {
    return activation == Activation::relu ? 0 : value * static_cast<A>(negative_slope);
  }
};

void run_on_gpu(const Call& call, int device, void* stream);

/// cpu_kernels.cpp defines it for each instruction set.
template <cpu::Isa kTarget>
void run_on_cpu(const Call& call, ThreadPool* threads);

}  // namespace ridgeline::frozen
