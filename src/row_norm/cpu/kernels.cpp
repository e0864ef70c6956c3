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

/// What the two passes share, for one thread.
template <class A, bool kAcross>
struct Pass {
  using At = Place<A, kAcross>;

  Pass(const Problem& call, bool needs_other)
      : problem(call),
        tile(call),
        columns(call),
        values(tile.buffer()),
        other(tile.buffer(needs_other || call.modulated_by_row)) {}

  void read_sum(const Matrix& addend) {
    A* x = values.data();
    tile.read(problem.input, x);
    add(addend, x);
    if (!problem.input_bias) return;
    tile.map(
        x, [x, bias = columns.input_bias.data()](At at) { return at.of(x) + at.of_column(bias); });
  }

  void add(const Matrix& matrix, A* to) {
    if (!matrix) return;
    tile.read(matrix, other.data());
    tile.map(to, [to, term = other.data()](At at) { return at.of(to) + at.of(term); });
  }

  void scale_rows(A* to) {
    if (!problem.modulated_by_row || !problem.scale) return;
    tile.read(problem.scale, other.data());
    tile.map(to, [to, scale = other.data(), offset = static_cast<A>(problem.scale_offset)](At at) {
      return at.of(to) * (at.of(scale) + offset);
    });
  }

  void modulate_rows(A* z) {
    scale_rows(z);
    if (problem.modulated_by_row) add(problem.shift, z);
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
    for (int64_t row = first; row < end; row += tile.rows()) {
      const int64_t segment = row / call_.segment_rows;
      pass_.columns.move_to(segment);
      tile.move_to(row, std::min(end, (segment + 1) * call_.segment_rows));
      read_sum();
      find_statistics();
      write_output();
    }
  }

 private:
  using At = Place<A, kAcross>;

  void read_sum() {
    A* x = pass_.values.data();
    pass_.read_sum(call_.add);
    if ((call_.add || call_.sum) && call_.sum_dtype != wide_dtype(call_.sum_dtype)) {
      const Table rounded{pass_.other.data(), call_.sum_dtype};
      write_line(x, pass_.tile.size(), rounded);
      read_line(rounded, pass_.tile.size(), x);
    }
    pass_.tile.write(x, call_.sum);
  }

  void find_statistics() {
    const auto& tile = pass_.tile;
    const A *x = pass_.values.data(), share = static_cast<A>(call_.share);
    A *mean = pass_.mean.data(), *first = pass_.sums[0].data(), *second = pass_.sums[1].data();
    if (call_.centred) {
      tile.sum_rows(mean, second, [=](At at) { return TwoTerms<A>{at.of(x), 0}; });
      for (int64_t row = 0; row < tile.rows(); ++row) mean[row] *= share;
    }
    tile.sum_rows(first, second, [=, prefetch = tile.prefetcher(call_.output, 0)](At at) {
      prefetch(at);
      const Vector<A> distance = at.of(x) - at.of_row(mean);
      return TwoTerms<A>{distance, distance * distance};
    });
    for (int64_t row = 0; row < tile.rows(); ++row) {
      // This mends the mean's rounding, which would show in a row of equal values.
      const A correction = call_.centred ? first[row] * share : 0;
      mean[row] += correction;
      pass_.inverse[row] = call_.invert(second[row] * share - correction * correction);
      if (call_.inverse_deviation)
        tile.statistic(call_.inverse_deviation, row) = pass_.inverse[row];
      if (call_.mean) tile.statistic(call_.mean, row) = mean[row];
    }
  }

  void write_output() {
    const auto& tile = pass_.tile;
    A* z = pass_.values.data();
    const A *mean = pass_.mean.data(), *inverse = pass_.inverse.data();
    const A *gain = pass_.columns.gain.data(), *offset = pass_.columns.offset.data();
    tile.map(z, [=, prefetch = tile.prefetcher(call_.input, 1)](At at) {
      prefetch(at);
      const Vector<A> y = (at.of(z) - at.of_row(mean)) * at.of_row(inverse);
      return multiply_add(y, at.of_column(gain), at.of_column(offset));
    });
    pass_.modulate_rows(z);
    if (call_.activation != Activation::none) activate<A>(call_, tile.size(), z, nullptr);
    tile.write(z, call_.output);
  }

  const ForwardCall& call_;
  Pass<A, kAcross> pass_;
};

template <class A, bool kAcross>
class Backward {
 public:
  explicit Backward(const BackwardCall& call)
      : call_(call),
        pass_(call, call.grad_sum || call.activation != Activation::none),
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
      normalise();
      read_gradient();
      write_gradient();
    }
    for (int sum = 0; sum < call_.sums; ++sum) {
      std::copy_n(totals_[sum].data(), call_.width, call_.partial<A>(part, sum));
    }
  }

 private:
  using At = Place<A, kAcross>;

  void normalise() {
    const auto& tile = pass_.tile;
    A *y = pass_.values.data(), *mean = pass_.mean.data(), *inverse = pass_.inverse.data();
    for (int64_t row = 0; row < tile.rows(); ++row) {
      inverse[row] = tile.statistic(call_.inverse_deviation, row);
      if (call_.centred) mean[row] = tile.statistic(call_.mean, row);
    }
    pass_.read_sum({});
    tile.map(y, [=, prefetch = tile.prefetcher(call_.input, 1)](At at) {
      prefetch(at);
      return (at.of(y) - at.of_row(mean)) * at.of_row(inverse);
    });
  }

  void apply_affine(A* z) {
    const A* y = pass_.values.data();
    const A *gain = pass_.columns.gain.data(), *offset = pass_.columns.offset.data();
    pass_.tile.map(
        z, [=](At at) { return multiply_add(at.of(y), at.of_column(gain), at.of_column(offset)); });
  }

  /// Takes it back to the result of the columns' gain and offset.
  void read_gradient() {
    const auto& tile = pass_.tile;
    A *dz = grad_.data(), *z = z_.data();
    tile.read(call_.grad_output, dz);
    if (call_.activation != Activation::none) {
      apply_affine(z);
      pass_.modulate_rows(z);
      activate(call_, tile.size(), z, dz);
    }
    if (!call_.modulated_by_row) return;
    tile.write(dz, call_.grad_shift);
    if (call_.grad_scale) {
      apply_affine(z);
      tile.map(z, [=](At at) { return at.of(z) * at.of(dz); });
      tile.write(z, call_.grad_scale);
    }
    pass_.scale_rows(dz);
  }

  void write_gradient() {
    const auto& tile = pass_.tile;
    A *grad = grad_.data(), *along = pass_.sums[0].data(), *constant = pass_.sums[1].data();
    const A *y = pass_.values.data(), *gain = pass_.columns.gain.data();
    const A* inverse = pass_.inverse.data();
    if (call_.sums > 0) {
      tile.add_to_columns(totals_[kDzY].data(), totals_[kDz].data(),
                          [=](At at) { return TwoTerms<A>{at.of(grad) * at.of(y), at.of(grad)}; });
    }
    const Matrix& result = call_.grad_input ? call_.grad_input : call_.input;
    tile.sum_rows(along, constant, [=, prefetch = tile.prefetcher(result, 0)](At at) {
      prefetch(at);
      const Vector<A> dy = at.of(grad) * at.of_column(gain);
      return TwoTerms<A>{dy * at.of(y), dy};
    });
    for (int64_t row = 0; row < tile.rows(); ++row) {
      const RowGradient<A> gradient(call_, inverse[row], along[row], constant[row]);
      along[row] = gradient.along;
      constant[row] = gradient.constant;
    }
    tile.map(grad, [=, prefetch = tile.prefetcher(call_.grad_output, 1)](At at) {
      prefetch(at);
      return multiply_add(at.of(grad) * at.of_column(gain), at.of_row(inverse),
                          multiply_add(at.of(y), at.of_row(along), at.of_row(constant)));
    });
    pass_.add(call_.grad_sum, grad);
    if (call_.sums > kDx) {
      tile.add_to_columns(totals_[kDx].data(), totals_[kDz].data(),
                          [=](At at) { return TwoTerms<A>{at.of(grad), 0}; });
    }
    tile.write(grad, call_.grad_input);
    tile.write(grad, call_.grad_add);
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
