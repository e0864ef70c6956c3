#pragma once

#include "cuda/mailbox.cuh"
#include "norm/passes.h"

namespace ridgeline::norm {

/// They lie in the room for partial results. Only backward keeps its `partials`, which come first.
template <class Pass>
RIDGELINE_INLINE auto* mailboxes(const Pass& pass, int64_t partials) {
  using Mailbox = cuda::Mailbox<typename Pass::Total>;
  return static_cast<Mailbox*>(pass.partials) + (Pass::kBackward ? partials : 0);
}

}  // namespace ridgeline::norm
