// The arithmetic of forward and backward above the level of single elements, for CPU and GPU.
//
// Both passes have the same shape, so every traversal is written once for the two:
//   reduce   sums a few terms over a part of a cell, given `prior`, into a `Total`
//   merge    `weigh`s and merges a statistic's totals, `conclude`s a summary and `publish`es it
//   apply    maps each element, given the `coefficients` that follow from the summary
//   finish   does the jobs that sum over samples: running statistics, parameter gradients
#pragma once

#include "core/length.h"
#include "norm/call.h"
#include "norm/totals.h"

namespace ridgeline::norm {

/// With d = x - centre, the activation's input is d * scale + shift, and the input's gradient is
/// dz * scale + d * gain + offset. The centre is the mean less the input's bias.
template <class A>
struct Coefficients {
  A centre, scale, shift, slope, gain, offset;
};

template <class A>
RIDGELINE_INLINE A inverse_deviation(const Call& call, A variance) {
  const auto eps = static_cast<A>(call.eps);
  return call.scaling == Scaling::length ? inverse_length(variance, eps)
                                         : quick_inverse_root(variance + eps);
}

/// The coefficients for a mean of zero and a deviation of one.
template <class A>
RIDGELINE_INLINE Coefficients<A> affine(const Call& call, Cell cell) {
  // Most calls have neither, and even an absent table costs a GPU two dozen instructions.
  A input_bias = 0, slope = static_cast<A>(call.negative_slope);
  if (call.input_bias || call.slope) {
    input_bias = call.input_bias.get<A>(cell.sample, cell.channel);
    slope = call.slope.get<A>(0, cell.channel, slope);
  }
  const A weight = call.weight.get<A>(cell.sample, cell.channel, 1);
  const A bias = call.bias.get<A>(cell.sample, cell.channel);
  return {-input_bias, weight, bias, slope, 0, 0};
}

/// Backward recomputes the activation's input from these, so both passes must get the same bits.
template <class A>
RIDGELINE_INLINE Coefficients<A> normalising(const Call& call, Coefficients<A> affine, A mean,
                                             A variance) {
  affine.centre += mean;
  affine.scale *= inverse_deviation(call, variance);
  return affine;
}

/// The values in a cell's statistic, once forward has published it.
template <class A>
RIDGELINE_INLINE A count_of(const Call& call, Cell cell) {
  if (call.count) return call.count.at<A>(cell.sample, call.problem.group_of(cell));
  return static_cast<A>(call.problem.values_per_statistic());
}

template <class A>
struct ForwardPass : ForwardCall {
  static constexpr bool kBackward = false, kExtraSums = false;
  /// Whether the finishing jobs read what `publish` writes.
  static constexpr bool kFinishesLast = true;
  using Real = A;
  template <class Number>
  using SumsOf = Sums<Number>;
  using Total = Moments<A>;

  struct Summary {
    A mean, variance, count;
  };

  RIDGELINE_INLINE Coefficients<A> prior(Cell /*cell*/) const { return {}; }

  RIDGELINE_INLINE bool needs_weighing() const { return static_cast<bool>(input_bias); }

  RIDGELINE_INLINE Total weigh(Total total, Cell cell) const {
    total.mean += input_bias.get<A>(cell.sample, cell.channel);
    return total;
  }

  RIDGELINE_INLINE Summary conclude(Total total, Cell /*cell*/) const {
    if (scaling == Scaling::length) {
      return {0, std::sqrt(total.m2 + total.count * total.mean * total.mean), total.count};
    }
    // Where all is padding, the inverse deviation must be finite even if eps is zero.
    if (total.count == 0) return {0, static_cast<A>(valid ? 1 : 0), 0};
    return {total.mean, quick_divide(total.m2, total.count), total.count};
  }

  RIDGELINE_INLINE void publish(Summary summary, Cell cell) const {
    if (mean) mean.at<A>(cell.sample, problem.group_of(cell)) = summary.mean;
    variance.at<A>(cell.sample, problem.group_of(cell)) = summary.variance;
    if (count) count.at<A>(cell.sample, problem.group_of(cell)) = summary.count;
    if (problem.samples == 1 && running_mean) track(cell.channel, as_batch(summary));
  }

  RIDGELINE_INLINE Summary published(Cell cell) const {
    const int64_t group = problem.group_of(cell);
    // Choosing a table and then reading it would make the GPU wait for one load after another.
    if (frozen) return {running_mean.get<A>(0, group), running_var.get<A>(0, group), 0};
    return {mean ? mean.at<A>(cell.sample, group) : 0, variance.at<A>(cell.sample, group), 0};
  }

  /// What `coefficients` reads from memory, for a kernel that does so before it has the summary.
  RIDGELINE_INLINE Coefficients<A> parameters(Cell cell) const { return affine<A>(*this, cell); }

  RIDGELINE_INLINE Coefficients<A> coefficients(Summary summary, Coefficients<A> parameters) const {
    return normalising(*this, parameters, summary.mean, summary.variance);
  }

  RIDGELINE_INLINE Coefficients<A> coefficients(Summary summary, Cell cell) const {
    return coefficients(summary, parameters(cell));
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

  RIDGELINE_INLINE SampleSums<A> finish_term(int64_t channel, int64_t sample) const {
    const A values = problem.size() == 0 ? 0 : count_of<A>(*this, {sample, channel});
    return as_batch({mean.at<A>(sample, channel), variance.at<A>(sample, channel), values});
  }

  RIDGELINE_INLINE void finish(int64_t job, SampleSums<A> sums) const {
    if (frozen) {
      const Cell cell = problem.cell_at(job);
      const Summary running = published(cell);
      mean.at<A>(cell.sample, cell.channel) = running.mean;
      variance.at<A>(cell.sample, cell.channel) = running.variance;
    } else {
      track(job, sums);
    }
  }

  static RIDGELINE_INLINE SampleSums<A> as_batch(Summary one) {
    if (one.count == 0) return {};
    return {1, one.mean, one.count == 1 ? 0 : one.variance * (one.count / (one.count - 1))};
  }

  /// Takes a batch into the running statistics.
  RIDGELINE_INLINE void track(int64_t channel, SampleSums<A> batch) const {
    if (!running_mean || batch.samples == 0) return;
    // Both loads come before any store, so that a GPU waits for them together.
    const A old_mean = running_mean.get<A>(0, channel), old_var = running_var.get<A>(0, channel);
    if (channel == 0 && num_batches_tracked != nullptr) ++*num_batches_tracked;
    const auto rate = static_cast<A>(momentum);
    if (rate == 0) return;
    running_mean.set(0, channel, (1 - rate) * old_mean + rate * (batch.mean / batch.samples));
    running_var.set(0, channel, (1 - rate) * old_var + rate * (batch.variance / batch.samples));
  }
};

template <class A, bool kExtra>
struct BackwardPass : BackwardCall {
  static constexpr bool kBackward = true, kExtraSums = kExtra, kFinishesLast = kExtra;
  using Real = A;
  template <class Number>
  using SumsOf = std::conditional_t<kExtra, ExtraGradientSums<Number>, GradientSums<Number>>;
  using Total = SumsOf<A>;

  struct Summary {
    A gain, offset;
  };

  RIDGELINE_INLINE Coefficients<A> prior(Cell cell) const {
    const int64_t group = problem.group_of(cell);
    return normalising(*this, affine<A>(*this, cell), mean ? mean.at<A>(cell.sample, group) : 0,
                       variance.at<A>(cell.sample, group));
  }

  static RIDGELINE_INLINE bool needs_weighing() { return true; }

  RIDGELINE_INLINE Total weigh(Total total, Cell cell) const {
    const A factor = weight.get<A>(cell.sample, cell.channel, 1);
    return total.map([&](A sum) { return sum * factor; });
  }

  RIDGELINE_INLINE Summary conclude(Total total, Cell cell) const {
    const A inverse = inverse_deviation_of(cell);
    if (scaling == Scaling::length) {
      return {length_gain(total.dz_d, variance.at<A>(0, cell.channel), inverse), 0};
    }
    const A factor = quick_divide(-inverse, std::max<A>(count_of<A>(*this, cell), 1));
    return {total.dz_d * inverse * factor * inverse, total.dz * factor};
  }

  RIDGELINE_INLINE void publish(Summary summary, Cell cell) const { *correction(cell) = summary; }

  RIDGELINE_INLINE Summary published(Cell cell) const {
    return corrections != nullptr ? *correction(cell) : Summary{};
  }

  RIDGELINE_INLINE Coefficients<A> parameters(Cell cell) const { return prior(cell); }

  static RIDGELINE_INLINE Coefficients<A> coefficients(Summary summary,
                                                       Coefficients<A> parameters) {
    parameters.gain = summary.gain;
    parameters.offset = summary.offset;
    return parameters;
  }

  RIDGELINE_INLINE Coefficients<A> coefficients(Summary summary, Cell cell) const {
    return coefficients(summary, parameters(cell));
  }

  // A job per channel for parameters that samples share, then one per cell for the others.
  RIDGELINE_INLINE int64_t finish_jobs() const {
    if (is_per_sample(grad_weight) || is_per_sample(grad_bias) || is_per_sample(grad_input_bias)) {
      return problem.channels + problem.cells();
    }
    const bool any = grad_weight || grad_bias || grad_input_bias || grad_slope;
    return any ? int64_t{problem.channels} : 0;
  }

  RIDGELINE_INLINE int64_t finish_terms(int64_t job) const {
    return job < problem.channels ? problem.samples * parts : int64_t{parts};
  }

  /// Of the gradients of bias, weight, input bias and slope.
  RIDGELINE_INLINE Total finish_term(int64_t job, int64_t term) const {
    const Cell cell =
        job < problem.channels ? Cell{term / parts, job} : problem.cell_at(job - problem.channels);
    const int64_t part = term % parts;
    const auto* totals = static_cast<const Total*>(partials);
    return finish_term(totals[problem.index_of(cell) * parts + part], cell, part);
  }

  RIDGELINE_INLINE Total finish_term(Total total, Cell cell, int64_t part) const {
    if constexpr (kExtra) total.d = input_gradient_sum(total, cell, part);
    total.dz_d *= inverse_deviation_of(cell);
    return total;
  }

  RIDGELINE_INLINE void finish(int64_t job, Total sums) const {
    const bool per_sample = job >= problem.channels;
    const Cell cell = per_sample ? problem.cell_at(job - problem.channels) : Cell{0, job};
    const auto write = [&](const Table& gradient, A sum) {
      if (is_per_sample(gradient) == per_sample) gradient.set(cell.sample, cell.channel, sum);
    };
    write(grad_bias, sums.dz);
    write(grad_weight, sums.dz_d);
    if constexpr (kExtra) {
      write(grad_input_bias, sums.d);
      write(grad_slope, sums.slope);
    } else {
      write(grad_input_bias, 0);
    }
  }

 private:
  static RIDGELINE_INLINE bool is_per_sample(const Table& table) { return table.row_stride != 0; }

  // The sum of the input's gradient over one part of a cell. That gradient has a constant term,
  // which part 0 counts for the whole cell.
  RIDGELINE_INLINE A input_gradient_sum(Total total, Cell cell, int64_t part) const {
    if (!grad_input_bias || bias_cancels(problem, frozen)) return 0;
    const Coefficients<A> c = coefficients(published(cell), cell);
    if (frozen) return total.dz * c.scale;
    const A values = part == 0 ? count_of<A>(*this, cell) / static_cast<A>(problem.group_size) : 0;
    return total.dz * c.scale + total.d * c.gain + values * c.offset;
  }

  RIDGELINE_INLINE A inverse_deviation_of(Cell cell) const {
    return inverse_deviation(*this, variance.at<A>(cell.sample, problem.group_of(cell)));
  }

  RIDGELINE_INLINE Summary* correction(Cell cell) const {
    return static_cast<Summary*>(corrections) + cell.sample * problem.groups +
           problem.group_of(cell);
  }
};

template <class T, class Visit>
void with_pass(const ForwardCall& call, Stages /*stages*/, const Visit& visit) {
  visit(ForwardPass<Wide<T>>{call});
}

template <class T, class Visit>
void with_pass(const BackwardCall& call, Stages stages, const Visit& visit) {
  if (stages.extra_sums) return visit(BackwardPass<Wide<T>, true>{call});
  visit(BackwardPass<Wide<T>, false>{call});
}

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
