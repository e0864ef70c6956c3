// Some rows, widened into a buffer that stays in the first-level cache. Each step of a pass is then
// a short loop that serves all dtypes.
//
// A *line* is what is contiguous in memory: a row, or with `kAcross` one column of several rows.
#pragma once

#include <algorithm>

#include "cpu/activation.h"
#include "cpu/lines.h"
#include "row_norm/call.h"

namespace ridgeline::row_norm::RIDGELINE_ISA {

using namespace cpu::RIDGELINE_ISA;

/// With a gradient it takes that back through the activation. Otherwise it replaces `z`.
template <class A>
void activate(const Problem& call, int64_t size, A* z, A* grad) {
  const Vector<A> slope = static_cast<A>(call.negative_slope);
  with_norm_activation(call.activation, slope, [&](auto function) {
    for (int64_t i = 0; i < size; i += kLanes<A>) {
      if (grad == nullptr) {
        store(z + i, function.value(load(z + i)));
      } else {
        store(grad + i, function.chain(load(z + i), load(grad + i)));
      }
    }
  });
}

/// A vector's place in a tile. It reads the values that belong there from any kind of array.
template <class A, bool kAcross>
struct Place {
  int64_t line, i, offset;

  RIDGELINE_INLINE Vector<A> of(const A* tile) const { return load(tile + offset); }
  RIDGELINE_INLINE Vector<A> of_row(const A* by_row) const {
    return kAcross ? load(by_row + i) : by_row[line];
  }
  RIDGELINE_INLINE Vector<A> of_column(const A* by_column) const {
    return kAcross ? by_column[line] : load(by_column + i);
  }
};

template <class A>
using TwoTerms = std::pair<Vector<A>, Vector<A>>;

template <class A, bool kAcross>
class Tile {
 public:
  using Place = RIDGELINE_ISA::Place<A, kAcross>;

  explicit Tile(const Problem& call)
      : call_(call), most_rows_(std::min(rows_that_fit(call.width), call.rows)) {}

  /// These make room for the tile itself, and for a value for each row or column.
  Array<A> buffer(bool needed = true) const {
    const int64_t lines = kAcross ? call_.width : most_rows_;
    return Array<A>(needed ? lines * round_up(kAcross ? most_rows_ : call_.width, kLanes<A>) : 0);
  }
  Array<A> by_row() const { return Array<A>(most_rows_); }
  Array<A> by_column() const { return Array<A>(call_.width); }

  /// Takes rows from `first` on, of one segment and one run of the fastest axis, up to `end`.
  void move_to(int64_t first, int64_t end) {
    first_ = first;
    rows_ = std::min({most_rows_, end - first, call_.inner - first % call_.inner});
    lines_ = kAcross ? call_.width : rows_;
    length_ = kAcross ? rows_ : call_.width;
    pitch_ = round_up(length_, kLanes<A>);
  }

  int64_t rows() const { return rows_; }
  int64_t size() const { return lines_ * pitch_; }

  void read(const Matrix& matrix, A* to) const {
    for (int64_t line = 0; line < lines_; ++line) {
      read_line(line_of(matrix, line), length_, to + line * pitch_);
    }
  }

  void write(const A* from, const Matrix& matrix) const {
    for (int64_t line = 0; matrix && line < lines_; ++line) {
      write_line(from + line * pitch_, length_, line_of(matrix, line));
    }
  }

  A& statistic(const Matrix& matrix, int64_t row) const {
    return *reinterpret_cast<A*>(static_cast<std::byte*>(call_.line(matrix, first_).data) +
                                 row * matrix.row_bytes[0]);
  }

  /// Asks for the memory of this tile or a later one, a little at each place, so that it arrives
  /// during the arithmetic.
  auto prefetcher(const Matrix& matrix, int tiles_ahead) const {
    const int64_t bytes = element_bytes(matrix.dtype), step = line_bytes(matrix);
    const int64_t ahead = tiles_ahead * rows_ * matrix.row_bytes[0];
    const auto* first = static_cast<const std::byte*>(call_.line(matrix, first_).data);
    return [=](const Place& at) { prefetch_at(first, ahead + at.line * step + at.i * bytes); };
  }

  /// Sets `to` to `value(place)`.
  template <class Value>
  RIDGELINE_INLINE void map(A* to, const Value& value) const {
    const int64_t lines = lines_, pitch = pitch_;
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t i = 0; i < pitch; i += kLanes<A>) {
        store(to + line * pitch + i, value(Place{line, i, line * pitch + i}));
      }
    }
  }

  /// These add the two `terms(place)` to their totals.
  template <class Terms>
  RIDGELINE_INLINE void sum_rows(A* first, A* second, const Terms& terms) const {
    std::fill_n(first, rows_, 0);
    std::fill_n(second, rows_, 0);
    sum<!kAcross>(first, second, terms);
  }
  template <class Terms>
  RIDGELINE_INLINE void add_to_columns(A* first, A* second, const Terms& terms) const {
    sum<kAcross>(first, second, terms);
  }

 private:
  static int64_t rows_that_fit(int64_t width) {
    constexpr int64_t kElements = 2048, kAcrossRows = 128;
    return kAcross ? kAcrossRows : std::max<int64_t>(kElements / width, 1);
  }

  static int64_t line_bytes(const Matrix& matrix) {
    return kAcross ? matrix.column_stride * element_bytes(matrix.dtype) : matrix.row_bytes[0];
  }

  Table line_of(const Matrix& matrix, int64_t line) const {
    Table table = call_.line(matrix, first_);
    table.data = static_cast<std::byte*>(table.data) + line * line_bytes(matrix);
    return table;
  }

  template <bool kAlongLines, class Terms>
  RIDGELINE_INLINE void sum(A* first, A* second, const Terms& terms) const {
    const int64_t lines = lines_, length = length_, pitch = pitch_;
    if constexpr (kAlongLines) {
      // Short stretches keep the rounding of a long line small.
      constexpr int64_t kStretch = 64 * kLanes<A>;
      for (int64_t line = 0; line < lines; ++line) {
        for (int64_t start = 0; start < length; start += kStretch) {
          TwoTerms<A> totals{0, 0};
          for_each_vector<A>(std::min(kStretch, length - start), [&](int64_t i, int count) {
            const TwoTerms<A> own = terms(Place{line, start + i, line * pitch + start + i});
            totals.first += own.first.first(count);
            totals.second += own.second.first(count);
          });
          first[line] += add_lanes(totals.first.raw);
          second[line] += add_lanes(totals.second.raw);
        }
      }
    } else {
      for (int64_t i = 0; i < pitch; i += kLanes<A>) {
        TwoTerms<A> totals{0, 0};
        for (int64_t line = 0; line < lines; ++line) {
          const TwoTerms<A> own = terms(Place{line, i, line * pitch + i});
          totals.first += own.first;
          totals.second += own.second;
        }
        store(first + i, load(first + i) + totals.first);
        store(second + i, load(second + i) + totals.second);
      }
    }
  }

  const Problem& call_;
  int64_t most_rows_, first_ = 0, rows_ = 0, lines_ = 0, length_ = 0, pitch_ = 0;
};

}  // namespace ridgeline::row_norm::RIDGELINE_ISA
