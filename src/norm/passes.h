// The arithmetic of forward and backward above the level of single elements, for CPU and GPU.
//
// Both passes have the same shape, so every traversal is written once for the two:
//   reduce   sums two terms over a part of a cell, given `prior`, into a `Total`
//   merge    `weigh`s and merges a statistic's totals, `conclude`s a summary and `publish`es it
//   apply    maps each element, given the `coefficients` that follow from the summary
//   finish   does the jobs that sum over samples: running statistics, parameter gradients
#pragma once

#include "core/length.h"
#include "norm/call.h"
#include "norm/totals.h"

namespace ridgeline::norm {

/// With d = x - centre, the activation's input is d * scale + shift, and the input's gradient is
/// dz * scale + d * gain + offset.
template <class A>
struct Coefficients {
  A centre, scale, shift, gain, offset;
};

template <class A>
RIDGELINE_INLINE A inverse_deviation(const Call& call, A variance) {
  const auto eps = static_cast<A>(call.eps);
  return call.scaling == Scaling::length ? inverse_length(variance, eps)
                                         : quick_inverse_root(variance + eps);
}

/// Backward recomputes the activation's input from these, so both passes must get the same bits.
template <class A>
RIDGELINE_INLINE Coefficients<A> normalising(const Call& call, Cell cell, A mean, A variance) {
  const A weight = call.weight.get<A>(cell.sample, cell.channel, 1);
  const A bias = call.bias.get<A>(cell.sample, cell.channel);
  return {mean, weight * inverse_deviation(call, variance), bias, 0, 0};
}

template <class A>
struct ForwardPass : ForwardCall {
  static constexpr bool kBackward = false;
  using Real = A;
  using Total = Moments<A>;

  struct Summary {
    A mean, variance;
  };

  RIDGELINE_INLINE Coefficients<A> prior(Cell /*cell*/) const { return {}; }

  RIDGELINE_INLINE Total weigh(Total total, Cell /*cell*/) const { return total; }

  RIDGELINE_INLINE Summary conclude(Total total, Cell /*cell*/) const {
    if (scaling == Scaling::length) {
      return {0, std::sqrt(total.m2 + total.count * total.mean * total.mean)};
    }
    return {total.mean, total.count == 0 ? 0 : quick_divide(total.m2, total.count)};
  }

  RIDGELINE_INLINE void publish(Summary summary, Cell cell) const {
    if (mean) mean.at<A>(cell.sample, problem.group_of(cell)) = summary.mean;
    variance.at<A>(cell.sample, problem.group_of(cell)) = summary.variance;
    if (problem.samples == 1) track(cell.channel, summary);
  }

  RIDGELINE_INLINE Summary published(Cell cell) const {
    const int64_t group = problem.group_of(cell);
    const Table& centres = frozen ? running_mean : mean;
    const Table& spreads = frozen ? running_var : variance;
    return {centres.get<A>(cell.sample, group), spreads.get<A>(cell.sample, group)};
  }

  RIDGELINE_INLINE Coefficients<A> coefficients(Summary summary, Cell cell) const {
    return normalising(*this, cell, summary.mean, summary.variance);
  }

  // Evaluation saves a copy of the running statistics, which may change before backward runs.
  // Training averages over the samples, unless `publish` has seen the only one.
  RIDGELINE_INLINE int64_t finish_jobs() const {
    if (frozen) return mean ? problem.cells() : 0;
    return running_mean && problem.samples > 1 ? int64_t{problem.channels} : 0;
  }

  RIDGELINE_INLINE int64_t finish_terms(int64_t /*job*/) const {
    return frozen ? 0 : int64_t{problem.samples};
  }

  RIDGELINE_INLINE Sums<A> finish_term(int64_t channel, int64_t sample) const {
    return {mean.at<A>(sample, channel), variance.at<A>(sample, channel)};
  }

  RIDGELINE_INLINE void finish(int64_t job, Sums<A> sums) const {
    if (frozen) {
      const Cell cell = problem.cell_at(job);
      const Summary running = published(cell);
      mean.at<A>(cell.sample, cell.channel) = running.mean;
      variance.at<A>(cell.sample, cell.channel) = running.variance;
    } else {
      const auto samples = static_cast<A>(problem.samples);
      track(job, {sums.first / samples, sums.second / samples});
    }
  }

 private:
  RIDGELINE_INLINE void track(int64_t channel, Summary batch) const {
    if (!running_mean || problem.size() == 0) return;
    if (channel == 0 && num_batches_tracked != nullptr) ++*num_batches_tracked;
    const auto rate = static_cast<A>(momentum);
    if (rate == 0) return;
    const auto count = static_cast<A>(problem.values_per_statistic());
    const A unbiased = batch.variance * (count / (count - 1));
    running_mean.set(0, channel, (1 - rate) * running_mean.get<A>(0, channel) + rate * batch.mean);
    running_var.set(0, channel, (1 - rate) * running_var.get<A>(0, channel) + rate * unbiased);
  }
};

template <class A>
struct BackwardPass : BackwardCall {
  static constexpr bool kBackward = true;
  using Real = A;
  using Total = Sums<A>;  // of dz and of dz * (x - mean), dz being the gradient before activation

  struct Summary {
    A gain, offset;
  };

  RIDGELINE_INLINE Coefficients<A> prior(Cell cell) const {
    const int64_t group = problem.group_of(cell);
    return normalising(*this, cell, mean ? mean.at<A>(cell.sample, group) : 0,
                       variance.at<A>(cell.sample, group));
  }

  RIDGELINE_INLINE Total weigh(Total total, Cell cell) const {
    const A factor = weight.get<A>(cell.sample, cell.channel, 1);
    return {total.first * factor, total.second * factor};
  }

  RIDGELINE_INLINE Summary conclude(Total total, Cell cell) const {
    const A inverse = inverse_deviation_of(cell);
    if (scaling == Scaling::length) {
      return {length_gain(total.second, variance.at<A>(0, cell.channel), inverse), 0};
    }
    const A factor = quick_divide(-inverse, static_cast<A>(problem.values_per_statistic()));
    return {total.second * inverse * factor * inverse, total.first * factor};
  }

  RIDGELINE_INLINE void publish(Summary summary, Cell cell) const { *correction(cell) = summary; }

  RIDGELINE_INLINE Summary published(Cell cell) const {
    return corrections != nullptr ? *correction(cell) : Summary{};
  }

  RIDGELINE_INLINE Coefficients<A> coefficients(Summary summary, Cell cell) const {
    Coefficients<A> result = prior(cell);
    result.gain = summary.gain;
    result.offset = summary.offset;
    return result;
  }

  // A job per channel for parameters that samples share, then one per cell for styles.
  RIDGELINE_INLINE int64_t finish_jobs() const {
    if (is_style(grad_weight) || is_style(grad_bias)) return problem.channels + problem.cells();
    return grad_weight || grad_bias ? int64_t{problem.channels} : 0;
  }

  RIDGELINE_INLINE int64_t finish_terms(int64_t job) const {
    return job < problem.channels ? problem.samples * parts : int64_t{parts};
  }

  RIDGELINE_INLINE Sums<A> finish_term(int64_t job, int64_t term) const {
    const Cell cell =
        job < problem.channels ? Cell{term / parts, job} : problem.cell_at(job - problem.channels);
    const Total total =
        static_cast<const Total*>(partials)[problem.index_of(cell) * parts + term % parts];
    return {total.first, total.second * inverse_deviation_of(cell)};
  }

  RIDGELINE_INLINE void finish(int64_t job, Sums<A> sums) const {
    const bool style = job >= problem.channels;
    const Cell cell = style ? problem.cell_at(job - problem.channels) : Cell{0, job};
    if (is_style(grad_bias) == style) grad_bias.set(cell.sample, cell.channel, sums.first);
    if (is_style(grad_weight) == style) grad_weight.set(cell.sample, cell.channel, sums.second);
  }

 private:
  static RIDGELINE_INLINE bool is_style(const Table& table) { return table.row_stride != 0; }

  RIDGELINE_INLINE A inverse_deviation_of(Cell cell) const {
    return inverse_deviation(*this, variance.at<A>(cell.sample, problem.group_of(cell)));
  }

  RIDGELINE_INLINE Summary* correction(Cell cell) const {
    return static_cast<Summary*>(corrections) + cell.sample * problem.groups +
           problem.group_of(cell);
  }
};

template <class T, class AnyCall>
using PassFor = std::conditional_t<std::is_same_v<AnyCall, ForwardCall>, ForwardPass<Wide<T>>,
                                   BackwardPass<Wide<T>>>;

/// The partial results of one statistic, which lie side by side.
template <class Pass>
struct StatisticParts {
  const Pass& pass;
  Cell first;
  typename Pass::Total* totals;

  RIDGELINE_INLINE StatisticParts(const Pass& pass, int64_t statistic)
      : pass(pass),
        first{statistic / pass.problem.groups,
              statistic % pass.problem.groups * pass.problem.group_size},
        totals(static_cast<typename Pass::Total*>(pass.partials) + statistic * count()) {}

  RIDGELINE_INLINE int64_t count() const { return pass.problem.group_size * pass.parts; }
  RIDGELINE_INLINE Cell cell_of(int64_t part) const {
    return {first.sample, first.channel + part / pass.parts};
  }
  RIDGELINE_INLINE typename Pass::Total operator()(int64_t part) const {
    return pass.weigh(totals[part], cell_of(part));
  }
};

}  // namespace ridgeline::norm
