// What follows the norm, as a kernel's template argument.
//
// Choosing the activation at run time costs backward a fifth of its speed in 16 bits, and a step in
// float32 from 12 to 50%. So the usual fusions are compiled in, and one general kernel serves the
// rest.
#pragma once

#include "core/activation.h"
#include "norm/passes.h"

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

template <class T, class Pass, class Visit>
void with_fusion(const Pass& pass, const Visit& visit) {
  using enum Activation;
  // Wider data has more instructions to spare, so its rarer fusions go to the general kernel.
  constexpr bool kShort = sizeof(T) == 2;
  if constexpr (kShort && (Pass::kExtraSums || !Pass::kBackward)) {
    if (pass.activation == prelu && !pass.adds) return visit(FixedFusion<prelu, false>{});
  }
  if (pass.activation == silu && !pass.adds) return visit(FixedFusion<silu, false>{});
  if constexpr (!Pass::kExtraSums) {
    if (pass.activation == relu) {
      return pass.adds ? visit(FixedFusion<relu, true>{}) : visit(FixedFusion<relu, false>{});
    }
    if (pass.activation == leaky_relu) {
      if (!pass.adds) return visit(FixedFusion<leaky_relu, false>{});
      if constexpr (kShort) return visit(FixedFusion<leaky_relu, true>{});
    }
    if (pass.activation == none && !pass.adds) return visit(NoFusion{});
  }
  visit(AnyFusion{});
}

/// Calls `visit(i, activation)` for each of a pack's V elements. Only PReLU, where the pass can
/// meet it, keeps a slope per lane in registers.
template <class Fusion, int V, class Pass, class A, int L, class Visit>
__device__ __forceinline__ void for_each_activation(const Pass& pass, A slope,
                                                    const Coefficients<A> (&lane)[L],
                                                    const Visit& visit) {
  if ((Pass::kExtraSums || !Pass::kBackward) && Fusion::activation(pass) == Activation::prelu) {
    for (int i = 0; i < V; ++i) visit(i, LeakyRelu<A>{lane[i % L].slope});
  } else {
    with_norm_activation(Fusion::activation(pass), slope, [&](auto activation) {
      for (int i = 0; i < V; ++i) visit(i, activation);
    });
  }
}

}  // namespace ridgeline::norm
