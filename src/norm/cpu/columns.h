// The stages where neighbouring values belong to different cells, so each lane follows a column.
// Tasks leave their totals in scratch memory as vectors. A stage of its own gathers them, so that
// the work on single numbers comes once per column, however many rows there are.
#pragma once

#include "cpu/stages.h"
#include "norm/cpu/elements.h"
#include "norm/cpu/lane_totals.h"
#include "norm/cpu/merge.h"
#include "norm/cpu/run.h"

namespace ridgeline::norm::RIDGELINE_ISA {

template <class T, class Pass>
class Columns {
 public:
  Columns(const Pass& pass, const CpuJob& job)
      : pass_(pass), problem_(pass.problem), split_(job.plan.columns), job_(job) {}

  void run() const {
    const Stages stages = job_.stages;
    const int64_t panels = split_.unit_panels;
    const int64_t units = problem_.slabs * split_.strips / panels;
    const int64_t tasks = panels * split_.shares;
    const int64_t values = problem_.size() / units;
    cpu::run_stages(
        job_.threads, units, values * sizeof(T) * (Pass::kBackward ? 2 : 1),
        {{tasks * stages.reduce, values / tasks,
          [this](int64_t begin, int64_t end) {
            with_elements<T, true>(pass_, [&](auto elements) { reduce(elements, begin, end); });
          }},
         {panels * vectors() * stages.reduce, (split_.shares + kLanes<A>)*kMergeCost,
          [this](int64_t begin, int64_t end) {
            for (int64_t i = begin; i < end; ++i) gather(i);
          }},
         {panels * stages.merge, split_.strip * kMergeCost,
          [this](int64_t begin, int64_t end) {
            for (int64_t i = begin; i < end; ++i) merge_statistics(panel_at(i));
          }},
         {tasks * stages.apply, values / tasks, [this](int64_t begin, int64_t end) {
            with_elements<T, false>(pass_, [&](auto elements) { apply(elements, begin, end); });
          }}});
  }

 private:
  using A = Wide<T>;
  using V = Vector<A>;
  using Running = typename Pass::template SumsOf<V>;
  using Totals = std::conditional_t<Pass::kBackward, LaneSums<Running>, LaneMoments<A>>;
  using Strip = Coefficients<V>[CpuColumnSplit::kStrip / kLanes<A>];

  /// So many rows are summed in registers at a time.
  static constexpr int kBand = 4;

  struct Panel {
    int64_t index, slab, first_column;
    int columns;
  };

  /// Whole rows of a panel. At the end of a folded slab, `extra` columns of one more follow.
  struct Share {
    int64_t begin;
    int rows, extra;
  };

  int vectors() const { return split_.strip / kLanes<A>; }

  // The same columns, some rows further down.
  int64_t ahead() const { return ceil_div(kPrefetch<T>, split_.strip) * split_.width; }

  Panel panel_at(int64_t index) const {
    const int64_t column = index % split_.strips * split_.strip;
    return {index, index / split_.strips, column,
            static_cast<int>(std::min<int64_t>(split_.strip, split_.width - column))};
  }

  Share share_of(const Panel& panel, int64_t index) const {
    const int64_t top = index * split_.kShareRows * split_.width;
    const int64_t left = std::min(problem_.slab_size() - top, split_.kShareRows * split_.width);
    const int64_t extra = left % split_.width - panel.first_column;
    return {panel.slab * problem_.slab_size() + top + panel.first_column,
            static_cast<int>(left / split_.width),
            static_cast<int>(std::clamp<int64_t>(extra, 0, panel.columns))};
  }

  Cell cell_of(const Panel& panel, int i) const {
    return problem_.cell_of_column(panel.slab, (panel.first_column + i) % problem_.width);
  }

  std::byte* place_of(const Panel& panel, int vector, int64_t share) const {
    return static_cast<std::byte*>(job_.scratch) +
           ((panel.index * vectors() + vector) * split_.shares + share) * sizeof(Totals);
  }

  template <class OfCell>
  [[gnu::noinline]] void fill(Strip& strip, const Panel& panel, const OfCell& of_cell) const {
    strip[(panel.columns - 1) / kLanes<A>] = {};
    for (int i = 0; i < panel.columns; ++i) {
      const Coefficients<A> c = of_cell(cell_of(panel, i));
      Coefficients<V>& lanes = strip[i / kLanes<A>];
      const int lane = i % kLanes<A>;
      lanes.centre.raw[lane] = c.centre;
      lanes.scale.raw[lane] = c.scale;
      lanes.shift.raw[lane] = c.shift;
      lanes.slope.raw[lane] = c.slope;
      lanes.gain.raw[lane] = c.gain;
      lanes.offset.raw[lane] = c.offset;
    }
  }

  void fill_prior(Strip& strip, const Panel& panel) const {
    fill(strip, panel, [&](Cell cell) { return pass_.prior(cell); });
  }

  void fill_final(Strip& strip, const Panel& panel) const {
    fill(strip, panel, [&](Cell cell) { return pass_.coefficients(pass_.published(cell), cell); });
  }

  template <class Elements>
  [[gnu::flatten, gnu::noinline]] void reduce(Elements elements, int64_t begin, int64_t end) const {
    Strip strip;
    for (int64_t task = begin; task < end; ++task) {
      const Panel panel = panel_at(task / split_.shares);
      const int64_t index = task % split_.shares;
      if (Pass::kBackward && (task == begin || index == 0)) fill_prior(strip, panel);
      if constexpr (Elements::kSurveys) {
        reduce_masked_share(elements, panel, index);
      } else {
        reduce_share(elements, panel, index, strip);
      }
    }
  }

  // With a mask each lane has its own count. Its centre is the mean, since `recentre` needs one
  // count for all. Masked slabs are not folded, so the share is whole rows.
  template <class Elements>
  void reduce_masked_share(const Elements& elements, const Panel& panel, int64_t index) const {
    const Share share = share_of(panel, index);
    Sums<V> found[std::extent_v<Strip>];
    Sums<V> sums[std::extent_v<Strip>];
    const int used = static_cast<int>(ceil_div(panel.columns, kLanes<A>));
    const auto sweep = [&](auto& results, const auto& step) {
      std::fill_n(results, used, Sums<V>{});
      for (int row = 0; row < share.rows; ++row) {
        for_each_vector<A>(panel.columns, [&](int64_t i, int count) {
          step(i / kLanes<A>, share.begin + row * split_.width + i, count);
        });
      }
    };
    const auto totals_of = [&](int v) {
      return Totals::from_sums(found[v].first, found[v].second, sums[v]);
    };
    sweep(found, [&](int v, int64_t at, int count) {
      elements.prefetch(at + ahead());
      elements.survey(found[v], at, count);
    });
    for (const bool again : {false, true}) {
      for (int v = 0; again && v < used; ++v) found[v].second = totals_of(v).mean;
      sweep(sums, [&](int v, int64_t at, int count) {
        elements.add(sums[v], at, count, {found[v].second});
      });
    }
    for (int v = 0; v < used; ++v) {
      const auto totals = totals_of(v);
      std::memcpy(place_of(panel, v, index), &totals, sizeof(totals));
    }
  }

  template <class Elements>
  void reduce_share(const Elements& elements, const Panel& panel, int64_t index,
                    Strip& strip) const {
    const Share share = share_of(panel, index);
    const int used = static_cast<int>(ceil_div(panel.columns, kLanes<A>));
    const int64_t width = split_.width;
    const int64_t distance = ahead();
    Running sums[std::extent_v<Strip>];
    for (int v = 0; v < used; ++v) {
      sums[v] = {};
      if constexpr (!Pass::kBackward) {
        const int left = (share.rows > 0 ? panel.columns : share.extra) - v * kLanes<A>;
        const T* first = static_cast<const T*>(pass_.input) + share.begin + v * kLanes<A>;
        strip[v].centre = left > 0 ? load(first, std::min(left, kLanes<A>)) : V(0);
      }
    }

    for (int row = 0, rows = 0; row <= share.rows; row += rows) {
      const bool whole = row < share.rows;
      rows = whole ? std::min(kBand, share.rows - row) : 1;
      for_each_vector<A>(whole ? panel.columns : share.extra, [&](int64_t i, int count) {
        const Coefficients<V>& c = strip[i / kLanes<A>];
        Running own = sums[i / kLanes<A>];
        for (int r = 0; r < rows; ++r) {
          const int64_t at = share.begin + (row + r) * width + i;
          elements.prefetch(at + (kBand - 1) * width + distance);
          elements.add(own, at, count, c);
        }
        sums[i / kLanes<A>] = own;
      });
      const int done = row + rows;
      if constexpr (!Pass::kBackward) {
        const bool recentres = whole && (done == kBand || done == 8 * kBand);
        for (int v = 0; recentres && v < used; ++v) {
          recentre(V(done), strip[v].centre, sums[v].first, sums[v].second);
        }
      }
    }

    for (int v = 0; v < used; ++v) {
      const V count = V(share.rows) + V(1).first(share.extra - v * kLanes<A>);
      const auto totals = Totals::from_sums(count, strip[v].centre, sums[v]);
      std::memcpy(place_of(panel, v, index), &totals, sizeof(totals));
    }
  }

  // Merges one vector's totals over all shares, into the partial results of its columns.
  void gather(int64_t task) const {
    const Panel panel = panel_at(task / vectors());
    const int vector = task % vectors();
    const int first = vector * kLanes<A>;
    if (first >= panel.columns) return;
    const Totals totals = merge_pairwise(0, split_.shares, [&](int64_t share) {
      Totals one;
      std::memcpy(&one, place_of(panel, vector, share), sizeof(one));
      return one;
    });
    auto* partials = static_cast<typename Pass::Total*>(pass_.partials);
    for (int i = first; i < std::min(first + kLanes<A>, panel.columns); ++i) {
      const int64_t column = panel.first_column + i;
      const int64_t part = column / problem_.width * problem_.run + column % problem_.run;
      partials[problem_.index_of(cell_of(panel, i)) * pass_.parts + part] = totals.lane(i - first);
    }
  }

  // Those whose first column is in this panel.
  void merge_statistics(const Panel& panel) const {
    for (int i = 0; i < std::min<int64_t>(panel.columns, problem_.width - panel.first_column);
         ++i) {
      const Cell cell = cell_of(panel, i);
      if ((panel.first_column + i) % problem_.run == 0 && cell.channel % problem_.group_size == 0) {
        merge_statistic(pass_, cell.sample * problem_.groups + problem_.group_of(cell));
      }
    }
  }

  // From the last task to the first, since the reduction has left the last ones in the cache.
  template <class Elements>
  [[gnu::flatten, gnu::noinline]] void apply(Elements elements, int64_t begin, int64_t end) const {
    Strip strip;
    const int64_t distance = ahead();
    for (int64_t task = end - 1; task >= begin; --task) {
      const Panel panel = panel_at(task / split_.shares);
      const int64_t index = task % split_.shares;
      if (task == end - 1 || index == split_.shares - 1) fill_final(strip, panel);
      const Share share = share_of(panel, index);
      for (int row = 0; row < share.rows + (share.extra > 0); ++row) {
        elements.apply(share.begin + row * split_.width,
                       row < share.rows ? panel.columns : share.extra, distance,
                       [&](int64_t i) -> auto& { return strip[i / kLanes<A>]; });
      }
    }
  }

  const Pass& pass_;
  const Problem& problem_;
  const CpuColumnSplit& split_;
  const CpuJob& job_;
};

}  // namespace ridgeline::norm::RIDGELINE_ISA
