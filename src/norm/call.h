// A validated call, with every large tensor in the working layout: what the CPU and CUDA code get.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/table.h"
#include "norm/problem.h"
#include "norm/validity.h"

namespace ridgeline::norm {

enum class Scaling : std::uint8_t {
  deviation,
  /// Weight norm: no centring, and `variance` holds the Euclidean norm. There may be no `mean`.
  length,
};

struct Call {
  Problem problem;
  Scaling scaling = Scaling::deviation;
  Activation activation = Activation::none;
  bool adds = false;    // a residual, of which backward may have only the mask
  bool frozen = false;  // the statistics do not depend on the input
  double eps = 0, negative_slope = 0;
  const void* input = nullptr;
  const void* residual = nullptr;
  Table weight, bias, input_bias, slope;  // by sample and channel
  Table mean, variance, count;            // by sample and group
  Validity valid;
  /// The reduction's partial results, [cell][parts].
  void* partials = nullptr;
  Divisor parts = 0;
};

struct ForwardCall : Call {
  void* output = nullptr;
  std::uint8_t* mask = nullptr;
  Table running_mean, running_var;
  int64_t* num_batches_tracked = nullptr;
  double momentum = 0;
};

struct BackwardCall : Call {
  const void* grad_output = nullptr;
  const std::uint8_t* mask = nullptr;
  void* grad_input = nullptr;
  void* grad_residual = nullptr;
  Table grad_weight, grad_bias, grad_input_bias, grad_slope;
  /// Two numbers per statistic, or null if the input's gradient does not flow through them.
  void* corrections = nullptr;
};

/// Whether a masked call has GPU kernels of its own. The others share a general one.
inline bool is_usual_with_mask(const Problem& problem, Activation activation, bool adds) {
  const bool simple =
      activation == Activation::none || is_gate(activation) || activation == Activation::silu;
  return simple && !adds && problem.size() < Validity::kSmallElements;
}

/// Which of the stages reduce -> merge -> apply a call needs.
struct Stages {
  bool backward = false;
  bool reduce = false, merge = false, apply = false;
  /// Backward takes `ExtraGradientSums`: for PReLU, and for an input bias that does not cancel.
  bool extra_sums = false;
  /// With a mask, `Validity::block`. No pack or vector may straddle a multiple of it.
  int64_t mask_block = 0;
  /// A masked call that takes the GPU's general kernels, which have the three stages apart.
  bool unusual = false;

  /// In a partial result.
  int numbers() const { return extra_sums ? 4 : backward ? 2 : 3; }
};

}  // namespace ridgeline::norm
