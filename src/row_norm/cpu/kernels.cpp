// Both passes, a tile at a time. Compiled once for each instruction set.
#include "cpu/parallel.h"
#include "row_norm/cpu/tile.h"
#include "row_norm/run.h"

namespace ridgeline::row_norm {
namespace RIDGELINE_ISA {
namespace {

/// Each column's parameters, with the scale and shift of one segment.
template <class A>
class Columns {
 public:
  explicit Columns(const Problem& call)
      : gain(call.width),
        offset(call.width),
        input_bias(call.input_bias ? call.width : 0),
        call_(call) {
    if (call.input_bias) read_line(call.input_bias.columns(), call.width, input_bias.data());
  }

  void move_to(int64_t segment) {
    if (std::exchange(segment_, segment) == segment) return;
    const int64_t width = call_.width;
    const auto read = [&](const Matrix& matrix, Array<A>& to, double added, A if_absent) {
      if (!matrix) return to.fill(if_absent);
      read_line(call_.line(matrix, segment * call_.segment_rows), width, to.data());
      for (int64_t i = 0; i < width; i += kLanes<A>)
        store(&to[i], load(&to[i]) + static_cast<A>(added));
    };
    read(call_.weight, gain, call_.weight_offset, 1);
    read(call_.bias, offset, 0, 0);
    if (call_.modulated_by_row || !(call_.scale || call_.shift)) return;
    Array<A> scale(width), shift(width);
    read(call_.scale, scale, call_.scale_offset, 1);
    read(call_.shift, shift, 0, 0);
    for (int64_t i = 0; i < width; i += kLanes<A>) {
      store(&gain[i], load(&gain[i]) * load(&scale[i]));
      store(&offset[i], multiply_add(load(&offset[i]), load(&scale[i]), load(&shift[i])));
    }
  }

  Array<A> gain, offset, input_bias;

 private:
  const Problem& call_;
  int64_t segment_ = -1;
};

/// What the two passes share, for one thread. A step writes to a buffer or a result, never an
/// operand.
template <class A, bool kAcross>
struct Pass {
  using At = Place<A, kAcross>;

  Pass(const Problem& call, bool needs_other)
      : problem(call),
        tile(call),
        columns(call),
        values(tile.buffer()),
        other(tile.buffer(needs_other || call.modulated_by_row)) {}

  Lines<A> add(Lines<A> x, const Matrix& matrix, Lines<A> to) {
    if (!matrix) return x;
    return tile.map(to,
                    [x, term = tile.read(matrix, other)](At at) { return at.of(x) + at.of(term); });
  }

  Lines<A> read_sum(const Matrix& addend) {
    const Lines<A> x = add(tile.read(problem.input, values), addend, tile.in(values));
    if (!problem.input_bias) return x;
    return tile.map(tile.in(values), [x, bias = columns.input_bias.data()](At at) {
      return at.of(x) + at.of_column(bias);
    });
  }

  Lines<A> scale_rows(Lines<A> x, Lines<A> to) {
    if (!problem.modulated_by_row || !problem.scale) return x;
    const auto offset = static_cast<A>(problem.scale_offset);
    return tile.map(to, [x, offset, scale = tile.read(problem.scale, other)](At at) {
      return at.of(x) * (at.of(scale) + offset);
    });
  }

  void modulate_rows(Lines<A> z) {
    if (problem.modulated_by_row) add(scale_rows(z, z), problem.shift, z);
  }

  /// Normalises, and applies the columns' gain and offset.
  Lines<A> apply_affine(Lines<A> x, Lines<A> to) {
    const A *centre = mean.data(), *factor = inverse.data();
    const A *gain = columns.gain.data(), *offset = columns.offset.data();
    return tile.map(to, [=, prefetch = tile.prefetcher(problem.input, 1)](At at) {
      prefetch(at.line, at.i);
      const Vector<A> y = (at.of(x) - at.of_row(centre)) * at.of_row(factor);
      return multiply_add(y, at.of_column(gain), at.of_column(offset));
    });
  }

  const Problem& problem;
  Tile<A, kAcross> tile;
  Columns<A> columns;
  Array<A> values, other;
  Array<A> mean = tile.by_row(), inverse = tile.by_row(), sums[2] = {tile.by_row(), tile.by_row()};
};

template <class A, bool kAcross>
class Forward {
 public:
  explicit Forward(const ForwardCall& call) : call_(call), pass_(call, call.add || call.sum) {}

  void run(int64_t first, int64_t end) {
    auto& tile = pass_.tile;
    const bool activates = call_.activation != Activation::none;
    for (int64_t row = first; row < end; row += tile.rows()) {
      const int64_t segment = row / call_.segment_rows;
      pass_.columns.move_to(segment);
      tile.move_to(row, std::min(end, (segment + 1) * call_.segment_rows));
      const Lines<A> x = read_sum();
      find_statistics(x);
      const Lines<A> z = pass_.apply_affine(
          x, activates ? tile.in(pass_.values) : tile.place_for(call_.output, pass_.values));
      pass_.modulate_rows(z);
      if (activates) activate(call_, tile.size(), z.data);
      tile.write(z, call_.output);
    }
  }

 private:
  using At = Place<A, kAcross>;

  Lines<A> read_sum() {
    const Lines<A> x = pass_.read_sum(call_.add);
    // Such a sum is in the buffer.
    if ((call_.add || call_.sum) && call_.sum_dtype != wide_dtype(call_.sum_dtype)) {
      const Table rounded{pass_.other.data(), call_.sum_dtype};
      write_line(x.data, pass_.tile.size(), rounded);
      read_line(rounded, pass_.tile.size(), x.data);
    }
    pass_.tile.write(x, call_.sum);
    return x;
  }

  void find_statistics(Lines<A> x) {
    const auto& tile = pass_.tile;
    const auto share = static_cast<A>(call_.share);
    A *mean = pass_.mean.data(), *first = pass_.sums[0].data(), *second = pass_.sums[1].data();
    if (call_.centred) {
      tile.sum_rows(mean, second, [=](At at) { return TwoTerms<A>{at.of(x), 0}; });
      for (int64_t row = 0; row < tile.rows(); ++row) mean[row] *= share;
    }
    tile.sum_rows(first, second, [=, prefetch = tile.prefetcher(call_.output, 0)](At at) {
      prefetch(at.line, at.i);
      const Vector<A> distance = at.of(x) - at.of_row(mean);
      return TwoTerms<A>{distance, distance * distance};
    });
    const Table inverses = tile.statistics(call_.inverse_deviation),
                means = tile.statistics(call_.mean);
    for (int64_t row = 0; row < tile.rows(); ++row) {
      // This mends the mean's rounding, which would show in a row of equal values.
      const A correction = call_.centred ? first[row] * share : 0;
      mean[row] += correction;
      pass_.inverse[row] = call_.invert(second[row] * share - correction * correction);
      if (inverses) inverses.at<A>(row, 0) = pass_.inverse[row];
      if (means) means.at<A>(row, 0) = mean[row];
    }
  }

  const ForwardCall& call_;
  Pass<A, kAcross> pass_;
};

template <class A, bool kAcross>
class Backward {
 public:
  explicit Backward(const BackwardCall& call)
      : call_(call),
        pass_(call, static_cast<bool>(call.grad_sum)),
        grad_(pass_.tile.buffer()),
        z_(pass_.tile.buffer(call.modulated_by_row || call.activation != Activation::none)) {}

  /// Takes one chunk of a segment.
  void run(int64_t part) {
    auto& tile = pass_.tile;
    const int64_t segment = part / call_.chunks, rows = ceil_div(call_.segment_rows, call_.chunks);
    const int64_t first = segment * call_.segment_rows + part % call_.chunks * rows;
    const int64_t end = std::min(first + rows, (segment + 1) * call_.segment_rows);
    pass_.columns.move_to(segment);
    for (Array<A>& total : totals_) total.fill(0);
    for (int64_t row = first; row < end; row += tile.rows()) {
      tile.move_to(row, end);
      read_statistics();
      const Lines<A> x = pass_.read_sum({});
      write_gradient(x, read_gradient(x));
    }
    for (int sum = 0; sum < call_.sums; ++sum) {
      std::copy_n(totals_[sum].data(), call_.width, call_.partial<A>(part, sum));
    }
  }

 private:
  using At = Place<A, kAcross>;

  void read_statistics() {
    const auto& tile = pass_.tile;
    const Table inverses = tile.statistics(call_.inverse_deviation),
                means = tile.statistics(call_.mean);
    for (int64_t row = 0; row < tile.rows(); ++row) {
      pass_.inverse[row] = inverses.at<A>(row, 0);
      if (means) pass_.mean[row] = means.at<A>(row, 0);
    }
  }

  /// Takes it back to the result of the columns' gain and offset.
  Lines<A> read_gradient(Lines<A> x) {
    const auto& tile = pass_.tile;
    Lines<A> dz = tile.read(call_.grad_output, grad_);
    if (call_.activation != Activation::none) {
      if (dz.data != grad_.data()) dz = tile.map(tile.in(grad_), [=](At at) { return at.of(dz); });
      pass_.modulate_rows(pass_.apply_affine(x, tile.in(z_)));
      through_activation(call_, tile.size(), z_.data(), dz.data);
    }
    if (!call_.modulated_by_row) return dz;
    tile.write(dz, call_.grad_shift);
    if (call_.grad_scale) {
      const Lines<A> z = pass_.apply_affine(x, tile.in(z_));
      tile.write(tile.map(z, [=](At at) { return at.of(z) * at.of(dz); }), call_.grad_scale);
    }
    return pass_.scale_rows(dz, tile.in(grad_));
  }

  void write_gradient(Lines<A> x, Lines<A> dz) {
    const auto& tile = pass_.tile;
    A *along = pass_.sums[0].data(), *constant = pass_.sums[1].data();
    const A *mean = pass_.mean.data(), *inverse = pass_.inverse.data(),
            *gain = pass_.columns.gain.data();
    const auto distance = [=](At at) { return at.of(x) - at.of_row(mean); };

    const Matrix& result = call_.grad_input ? call_.grad_input : call_.input;
    tile.sum_rows(along, constant, [=, prefetch = tile.prefetcher(result, 0)](At at) {
      prefetch(at.line, at.i);
      const Vector<A> dy = at.of(dz) * at.of_column(gain);
      return TwoTerms<A>{dy * distance(at), dy};
    });
    if (call_.sums > 0) {
      tile.add_to_columns(totals_[kDzY].data(), totals_[kDz].data(),
                          [=, prefetch = tile.prefetcher(call_.input, 1)](At at) {
                            prefetch(at.line, at.i);
                            return TwoTerms<A>{at.of(dz) * (distance(at) * at.of_row(inverse)),
                                               at.of(dz)};
                          });
    }
    for (int64_t row = 0; row < tile.rows(); ++row) {
      const RowGradient<A> gradient(call_, inverse[row], along[row] * inverse[row], constant[row]);
      along[row] = gradient.along;
      constant[row] = gradient.constant;
    }
    const Lines<A> dx = tile.place_for(call_.grad_input, grad_);
    tile.map(dx, [=, prefetch = tile.prefetcher(call_.grad_output, 1)](At at) {
      prefetch(at.line, at.i);
      const Vector<A> factor = at.of_row(inverse);
      return multiply_add(
          at.of(dz) * at.of_column(gain), factor,
          multiply_add(distance(at) * factor, at.of_row(along), at.of_row(constant)));
    });
    pass_.add(dx, call_.grad_sum, dx);
    if (call_.sums > kDx) {
      tile.add_to_columns(totals_[kDx].data(), totals_[kDz].data(),
                          [=](At at) { return TwoTerms<A>{at.of(dx), 0}; });
    }
    tile.write(dx, call_.grad_input);
    tile.write(dx, call_.grad_add);
  }

  const BackwardCall& call_;
  Pass<A, kAcross> pass_;
  Array<A> grad_, z_;
  Array<A> totals_[kSums] = {pass_.tile.by_column(), pass_.tile.by_column(),
                             pass_.tile.by_column()};
};

/// Adds up the chunks' partial sums, for the columns of one vector.
template <class A>
void finish_gradients(const BackwardCall& call, int64_t first) {
  const int count = static_cast<int>(std::min<int64_t>(kLanes<A>, call.width - first));
  A all[kLanes<A>][kSums] = {};
  for (int64_t segment = 0; segment < call.segments; ++segment) {
    Vector<A> sums[kSums] = {0, 0, 0};
    for (int64_t part = segment * call.chunks; part < (segment + 1) * call.chunks; ++part) {
      for (int sum = 0; sum < call.sums; ++sum)
        sums[sum] += load(call.partial<A>(part, sum) + first, count);
    }
    const int64_t row = segment * call.segment_rows;
    for (int i = 0; i < count; ++i) {
      const A totals[] = {sums[kDzY].raw[i], sums[kDz].raw[i], sums[kDx].raw[i]};
      if (call.wants_segment_gradients()) call.write_segment_gradients(row, first + i, totals);
      const A factor = call.segment_factor<A>(row, first + i);
      for (int sum = 0; sum < kSums; ++sum) all[i][sum] += totals[sum] * (sum == kDx ? 1 : factor);
    }
  }
  for (int i = 0; i < count; ++i) call.write_parameter_gradients(first + i, all[i]);
}

template <class A, bool kAcross>
void run_pass(const ForwardCall& call, ThreadPool* threads) {
  cpu::for_each_range(threads, call.rows, call.width, [&](int64_t first, int64_t end) {
    Forward<A, kAcross>(call).run(first, end);
  });
}

template <class A, bool kAcross>
void run_pass(const BackwardCall& call, ThreadPool* threads) {
  if (const int64_t parts = call.segments * call.chunks; parts > 0) {
    cpu::for_each_range(threads, parts, call.rows / parts * call.width,
                        [&](int64_t part, int64_t end) {
                          for (Backward<A, kAcross> backward(call); part < end; ++part)
                            backward.run(part);
                        });
  }
  if (call.sums == 0) return;
  cpu::for_each_task(threads, ceil_div(call.width, kLanes<A>),
                     call.segments * call.chunks * kLanes<A>,
                     [&](int64_t vector) { finish_gradients<A>(call, vector * kLanes<A>); });
}

}  // namespace
}  // namespace RIDGELINE_ISA

template <cpu::Isa kTarget, class AnyCall>
void run_on_cpu(const AnyCall& call, ThreadPool* threads) {
  using RIDGELINE_ISA::run_pass;
  if (call.input.dtype == DType::float64) return run_pass<double, false>(call, threads);
  call.across ? run_pass<float, true>(call, threads) : run_pass<float, false>(call, threads);
}

template void run_on_cpu<cpu::RIDGELINE_ISA::kIsa>(const ForwardCall&, ThreadPool*);
template void run_on_cpu<cpu::RIDGELINE_ISA::kIsa>(const BackwardCall&, ThreadPool*);

}  // namespace ridgeline::row_norm
