// What synchronised batch norm does for each channel, before and after its collective.
#pragma once

#include "norm/passes.h"

namespace ridgeline::norm {

/// By rank and channel. Counts are floating point, so that no number of values overflows them.
struct Shares {
  int64_t ranks = 0;
  Table count;
  /// Forward, the mean and the variance. Backward, the gradients of the bias and the weight.
  Table first, second;
};

/// Completes this rank's share in backward, whose sums the ordinary stages have written.
template <class A>
struct Offer {
  Shares own;
  int64_t count = 0;
  Table grad_bias, grad_weight;

  RIDGELINE_INLINE void operator()(int64_t channel) const {
    own.count.at<A>(0, channel) = static_cast<A>(count);
    grad_bias.set(0, channel, own.first.at<A>(0, channel));
    grad_weight.set(0, channel, own.second.at<A>(0, channel));
  }
};

/// Every rank merges the shares in the same order, and so gets the same bits.
template <class A>
struct JoinForward {
  Shares all;
  ForwardPass<A> pass;

  RIDGELINE_INLINE void operator()(int64_t channel) const {
    Moments<A> total{};
    for (int64_t rank = 0; rank < all.ranks; ++rank) {
      const A count = all.count.at<A>(rank, channel);
      const A m2 = all.second.at<A>(rank, channel) * count;
      total = merge(total, {count, all.first.at<A>(rank, channel), m2});
    }
    const auto summary = pass.conclude(total, {0, channel});
    pass.mean.template at<A>(0, channel) = summary.mean;
    pass.variance.template at<A>(0, channel) = summary.variance;
    pass.count.set(0, channel, total.count);
    pass.track(channel, pass.as_batch(summary));
  }
};

template <class A>
struct JoinBackward {
  Shares all;
  BackwardPass<A, false> pass;

  RIDGELINE_INLINE void operator()(int64_t channel) const {
    A count = 0;
    GradientSums<A> sums{};
    for (int64_t rank = 0; rank < all.ranks; ++rank) {
      count += all.count.at<A>(rank, channel);
      sums = merge(sums, {all.first.at<A>(rank, channel), all.second.at<A>(rank, channel)});
    }
    count = pass.count.template get<A>(0, channel, count);
    const A inverse = inverse_deviation(pass, pass.variance.template at<A>(0, channel));
    const A factor = -pass.weight.template get<A>(0, channel, 1) * inverse / count;
    pass.publish({sums.dz_d * factor * inverse, sums.dz * factor}, {0, channel});
  }
};

}  // namespace ridgeline::norm
