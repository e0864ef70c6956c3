// The two passes of a norm on PyTorch's tensors, for the registered ops and for the eager path.
#pragma once

#include <array>
#include <bitset>
#include <vector>

#include "ridgeline/norm.h"
#include "ridgeline/sync_norm.h"
#include "tensors.h"

namespace ridgeline::pytorch {

/// All that can have a gradient, in the order of the ops' arguments and of their gradient bits.
enum Operand : std::uint8_t { kInput, kWeight, kBias, kResidual, kInputBias, kSlope, kOperands };
inline constexpr std::array<const char*, kOperands> kOperandNames{
    "input", "weight", "bias", "residual", "input_bias", "slope"};
using Operands = std::array<MaybeRef, kOperands>;
using Gradients = std::array<MaybeTensor, kOperands>;

/// The running statistics and their counter, which a forward pass may write.
enum Tracked : std::uint8_t { kMean, kVariance, kBatches, kTracked };
using Running = std::array<MaybeRef, kTracked>;

/// What backward needs of forward. `mask` has the open gates, and `valid` is the user's mask.
struct Saved {
  MaybeRef statistics, mask, valid{};
};

/// The output, and then what is saved.
using Normalised = std::array<MaybeTensor, 3>;

/// In place there is no output, and nothing is saved.
enum class Keep : std::uint8_t { in_place, output, output_and_saved };

/// With an `exchange`, each is one stage of synchronised batch norm.
Normalised forward(const Operands& operands, const Running& running, const NormOptions& options,
                   Keep keep, const MaybeRef& valid = {}, const Exchange* exchange = nullptr);

/// The slope's gradient is by channel, and in the statistics' dtype.
Gradients backward(TensorRef grad_output, const Operands& operands, const Saved& saved,
                   const NormOptions& options, std::bitset<kOperands> wanted,
                   const Exchange* exchange = nullptr);

/// Only raises the errors that `forward` would.
void check_forward(const Operands& operands, const Running& running, const NormOptions& options,
                   const MaybeRef& valid);

/// This rank's statistics, for synchronised batch norm.
Tensor share_statistics(const Tensor& input, const MaybeTensor& valid);

}  // namespace ridgeline::pytorch
