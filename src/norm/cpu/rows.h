// The stages for long runs, where all lanes belong to one cell. Each statistic is a unit of the
// schedule, and pieces are numbered as their partial results are: by cell, then part.
#pragma once

#include "cpu/stages.h"
#include "norm/cpu/elements.h"
#include "norm/cpu/merge.h"
#include "norm/cpu/run.h"

namespace ridgeline::norm::RIDGELINE_ISA {

template <class T, class Pass>
class Rows {
 public:
  Rows(const Pass& pass, const CpuJob& job)
      : pass_(pass), problem_(pass.problem), split_(job.plan.rows), job_(job) {}

  void run() const {
    const Stages stages = job_.stages;
    const int64_t values = problem_.values_per_statistic();
    const int64_t pieces = problem_.group_size * split_.pieces;
    const int64_t cost = values / std::max<int64_t>(pieces, 1) + kMergeCost;
    cpu::run_stages(
        job_.threads, problem_.statistics(), values * sizeof(T) * (Pass::kBackward ? 2 : 1),
        {{pieces * stages.reduce, cost,
          [this](int64_t begin, int64_t end) {
            with_elements<T, true>(pass_, [&](auto elements) { reduce(elements, begin, end); });
          }},
         {stages.merge, pieces * kMergeCost,
          [this](int64_t begin, int64_t end) {
            for (int64_t i = begin; i < end; ++i) merge_statistic(pass_, i);
          }},
         {pieces * stages.apply, cost, [this](int64_t begin, int64_t end) {
            with_elements<T, false>(pass_, [&](auto elements) { apply(elements, begin, end); });
          }}});
  }

 private:
  using A = Wide<T>;
  using V = Vector<A>;
  using Total = typename Pass::Total;

  /// After so many elements, sums move to float64: equal terms all round the same way.
  static constexpr int64_t kStretch = 64 * kLanes<A>;

  /// `runs` spans of `size` elements, a repeat apart.
  struct Piece {
    Cell cell;
    int64_t begin, size, runs;
  };

  Piece piece_at(int64_t index) const {
    const Cell cell = problem_.cell_at(index / split_.pieces);
    const int64_t part = index % split_.pieces;
    const int64_t repeat = part / split_.segments * split_.stack;
    const int64_t skipped = part % split_.segments * split_.kPiece;
    return {cell, problem_.offset_of_run(cell, repeat) + skipped,
            std::min(split_.kPiece, problem_.run - skipped),
            std::min(split_.stack, problem_.repeats - repeat)};
  }

  // What follows a short run is another cell's, and would leave the cache again if it were far off.
  int64_t ahead() const {
    return std::clamp<int64_t>(problem_.run, kPrefetch<T> / 4, kPrefetch<T>);
  }

  static Coefficients<V> in_all_lanes(const Coefficients<A>& c) {
    return {c.centre, c.scale, c.shift, c.slope, c.gain, c.offset};
  }

  // The mean of the first few values, and exactly their value if they are all alike.
  A rough_mean(const Piece& piece) const {
    const T* x = static_cast<const T*>(pass_.input) + piece.begin;
    const int count = std::min<int64_t>(piece.size, kLanes<A>);
    return widen(*x) + add_lanes((load(x, count) - widen(*x)).first(count).raw) / count;
  }

  // How many values count, and a number near them.
  template <class Elements>
  std::pair<A, A> survey(const Elements& elements, const Piece& piece) const {
    if (!Elements::kSurveys) return {static_cast<A>(piece.runs * piece.size), rough_mean(piece)};
    Sums<V> found{};
    for (int64_t run = 0; run < piece.runs; ++run) {
      for_each_vector<A>(piece.size, [&](int64_t i, int count) {
        elements.survey(found, piece.begin + run * problem_.width + i, count);
      });
    }
    int lane = 0;
    while (lane + 1 < kLanes<A> && found.first.raw[lane] == 0) ++lane;
    return {add_lanes(found.first.raw), A{found.second.raw[lane]}};
  }

  template <class Elements>
  auto sums_of(const Elements& elements, const Piece& piece, Coefficients<A> prior) const {
    const Coefficients<V> c = in_all_lanes(prior);
    const int64_t distance = ahead();
    typename Pass::template SumsOf<double> total{};
    // Two chains of sums take turns, since one would wait for the adder.
    typename Pass::template SumsOf<V> sums{};
    auto other = sums;
    int64_t pending = 0;
    const auto settle = [&] {
      total = merge(total, merge(sums, other).map([](V v) -> double { return add_lanes(v.raw); }));
      sums = other = {};
      pending = 0;
    };
    for (int64_t run = 0; run < piece.runs; ++run) {
      for (int64_t done = 0; done < piece.size; done += kStretch) {
        if (pending >= kStretch) settle();
        const int64_t begin = piece.begin + run * problem_.width + done;
        const int64_t size = std::min(kStretch, piece.size - done);
        for_each_vector<A>(size, [&](int64_t i, int count) {
          elements.prefetch(begin + i + distance);
          elements.add(sums, begin + i, count, c);
          std::swap(sums, other);
        });
        pending += round_up(size, kLanes<A>);
      }
    }
    settle();
    return total.map([](double sum) { return static_cast<A>(sum); });
  }

  template <class Elements>
  [[gnu::flatten, gnu::noinline]] void reduce(Elements elements, int64_t begin, int64_t end) const {
    for (int64_t index = begin; index < end; ++index) {
      const Piece piece = piece_at(index);
      Total& total = static_cast<Total*>(pass_.partials)[index];
      if constexpr (Pass::kBackward) {
        total = sums_of(elements, piece, pass_.prior(piece.cell));
      } else {
        const auto [count, centre] = survey(elements, piece);
        const auto around = [&, count = count](A point) {
          const Sums<A> sums = sums_of(elements, piece, {point});
          return Total::from_sums(count, point, sums.first, sums.second);
        };
        total = around(centre);
        // A centre more than three deviations out has cost digits: sum again around the mean.
        const A distance = total.mean - centre;
        if (distance * distance * total.count > 9 * total.m2) total = around(total.mean);
      }
    }
  }

  template <class Elements>
  [[gnu::flatten, gnu::noinline]] void apply(Elements elements, int64_t begin, int64_t end) const {
    for (int64_t index = begin; index < end; ++index) {
      const Piece piece = piece_at(index);
      const auto c = in_all_lanes(pass_.coefficients(pass_.published(piece.cell), piece.cell));
      for (int64_t run = 0; run < piece.runs; ++run) {
        elements.apply(piece.begin + run * problem_.width, piece.size, ahead(),
                       [&](int64_t /*i*/) -> auto& { return c; });
      }
    }
  }

  const Pass& pass_;
  const Problem& problem_;
  const CpuRowSplit& split_;
  const CpuJob& job_;
};

}  // namespace ridgeline::norm::RIDGELINE_ISA
