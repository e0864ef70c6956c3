// What follows the norm, as a kernel's template argument.
//
// With 16-bit data the kernels have few instructions to spare, and choosing the activation at run
// time cost backward a fifth of its speed. So the usual fusions are compiled in, and one general
// kernel serves the rest.
#pragma once

#include "core/activation.h"
#include "norm/call.h"

namespace ridgeline::norm {

template <Activation kActivation, bool kResidual>
struct FixedFusion {
  static constexpr bool kMayAdd = kResidual;
  static __device__ __forceinline__ Activation activation(const Call&) { return kActivation; }
  static __device__ __forceinline__ bool adds(const Call&) { return kResidual; }
};

struct AnyFusion {
  static constexpr bool kMayAdd = true;
  static __device__ __forceinline__ Activation activation(const Call& call) {
    return call.activation;
  }
  static __device__ __forceinline__ bool adds(const Call& call) { return call.adds; }
};

using NoFusion = FixedFusion<Activation::none, false>;

template <class Visit>
void with_fusion(const Call& call, const Visit& visit) {
  using enum Activation;
  if (call.activation == relu) {
    return call.adds ? visit(FixedFusion<relu, true>{}) : visit(FixedFusion<relu, false>{});
  }
  if (call.activation == leaky_relu) {
    return call.adds ? visit(FixedFusion<leaky_relu, true>{})
                     : visit(FixedFusion<leaky_relu, false>{});
  }
  if (call.activation == silu && !call.adds) return visit(FixedFusion<silu, false>{});
  if (call.activation == none && !call.adds) return visit(NoFusion{});
  visit(AnyFusion{});
}

}  // namespace ridgeline::norm
