// What follows the norm, as a kernel's template argument.
//
// Choosing the activation at run time costs backward a fifth of its speed in 16 bits, and a step in
// float32 from 12 to 50%. So the usual fusions are compiled in, and one general kernel serves the
// rest. Masks have kernels of both kinds, since their registers would slow the others.
#pragma once

#include "core/activation.h"
#include "norm/passes.h"

namespace ridgeline::norm {

template <Activation kActivation, bool kResidual, bool kMask = false>
struct FixedFusion {
  static constexpr bool kGeneral = false, kMayAdd = kResidual, kMayMask = kMask;
  static __device__ __forceinline__ Activation activation(const Call&) { return kActivation; }
  static __device__ __forceinline__ bool adds(const Call&) { return kResidual; }
  static __device__ __forceinline__ bool masks(const Call&) { return kMask; }
};

template <bool kMask>
struct AnyFusion {
  static constexpr bool kGeneral = true, kMayAdd = true, kMayMask = kMask;
  static __device__ __forceinline__ Activation activation(const Call& call) {
    return call.activation;
  }
  static __device__ __forceinline__ bool adds(const Call& call) { return call.adds; }
  static __device__ __forceinline__ bool masks(const Call& call) { return kMask && call.valid; }
};

using NoFusion = FixedFusion<Activation::none, false>;

/// With a mask, one kernel serves no activation, ReLU and leaky ReLU.
using MaskedGate = FixedFusion<Activation::leaky_relu, false, true>;

template <class A>
struct AnyGate {
  A slope;
  bool shuts;  // ReLU, which gives zero even for an infinity

  __device__ __forceinline__ A value(A z) const { return chain(z, z); }
  __device__ __forceinline__ A chain(A z, A grad) const {
    return is_open(z) ? grad : shuts ? 0 : grad * slope;
  }
};

template <class T, class Pass, class Visit>
void with_fusion(const Pass& pass, Stages stages, const Visit& visit) {
  using enum Activation;
  if (stages.unusual) return visit(AnyFusion<true>{});
  if constexpr (!Pass::kExtraSums) {
    if (pass.valid) {
      return pass.activation == silu ? visit(FixedFusion<silu, false, true>{})
                                     : visit(MaskedGate{});
    }
  }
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
  visit(AnyFusion<false>{});
}

/// Calls `visit(i, activation)` for each of a pack's V elements. Only PReLU, where the pass can
/// meet it, keeps a slope per lane in registers.
template <class Fusion, int V, class Pass, class A, int L, class Visit>
__device__ __forceinline__ void for_each_activation(const Pass& pass, A slope,
                                                    const Coefficients<A> (&lane)[L],
                                                    const Visit& visit) {
  if constexpr (std::is_same_v<Fusion, MaskedGate>) {
    const AnyGate<A> gate{pass.activation == Activation::none ? 1 : slope,
                          pass.activation == Activation::relu};
    for (int i = 0; i < V; ++i) visit(i, gate);
  } else if ((Pass::kExtraSums || !Pass::kBackward) &&
             Fusion::activation(pass) == Activation::prelu) {
    for (int i = 0; i < V; ++i) visit(i, LeakyRelu<A>{lane[i % L].slope});
  } else {
    with_norm_activation(Fusion::activation(pass), slope, [&](auto activation) {
      for (int i = 0; i < V; ++i) visit(i, activation);
    });
  }
}

}  // namespace ridgeline::norm
