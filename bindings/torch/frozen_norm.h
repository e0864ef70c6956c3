// The two passes of frozen batch norm on PyTorch's tensors, for the ops and for the eager path.
#pragma once

#include <array>

#include "ridgeline/frozen_norm.h"
#include "tensors.h"

namespace ridgeline::pytorch::frozen {

/// In the order of the op's arguments. The first two can have gradients.
enum Operand : std::uint8_t { kInput, kResidual, kWeight, kBias, kMean, kVariance, kOperands };
inline constexpr int kVarying = 2;

/// The output, the coefficients, and a mask if backward needs one.
std::array<MaybeTensor, 3> forward(const std::array<MaybeRef, kOperands>& operands,
                                   const FrozenNormOptions& options, DType out_dtype, bool save);

/// The gradients of those that are given a dtype.
std::array<MaybeTensor, kVarying> backward(
    TensorRef grad_output, TensorRef coefficients, const MaybeRef& mask, const Dims& output_strides,
    const FrozenNormOptions& options, const std::array<std::optional<DType>, kVarying>& dtypes);

}  // namespace ridgeline::pytorch::frozen
