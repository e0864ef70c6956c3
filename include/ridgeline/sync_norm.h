// Batch norm in training, over the joined batch of several ranks. Each pass is two calls with a
// collective of yours between them:
//
//   share    writes this rank's share, of shape (1, 3, C)
//            forward, gather the shares of all ranks; backward, gather them or sum them
//   finish   reads the result, of shape (ranks, 3, C), and completes the pass
//
// Ranks may be of any size, or empty. Neither call waits for the device.
#pragma once

#include "ridgeline/norm.h"

namespace ridgeline {

enum class SyncStage : std::uint8_t { share, finish };

struct Exchange {
  SyncStage stage = SyncStage::share;
  /// In the dtype of the saved statistics.
  TensorView shares{};
};

/// `share` reads only the input and `valid`. `finish` needs `mean` and `variance`, and takes no
/// `input_bias`. Its `count` is over all ranks, and all need it if any has `valid`.
RIDGELINE_API std::size_t sync_norm_workspace(const NormForwardArgs& args,
                                              const NormOptions& options, const Exchange& exchange);
RIDGELINE_API void sync_norm(const NormForwardArgs& args, const NormOptions& options,
                             const Exchange& exchange, const Context& context);

/// `share` writes the parameters' gradients, over this rank alone. `finish` writes the others.
RIDGELINE_API std::size_t sync_norm_workspace(const NormBackwardArgs& args,
                                              const NormOptions& options, const Exchange& exchange);
RIDGELINE_API void sync_norm(const NormBackwardArgs& args, const NormOptions& options,
                             const Exchange& exchange, const Context& context);

}  // namespace ridgeline
