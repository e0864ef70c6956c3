// Some rows, few enough to stay in the first-level cache. Each step of a pass is a short loop over
// them, in the type of the arithmetic. Tensors of another dtype go through a buffer.
//
// A *line* is what is contiguous in memory: a row, or with `kAcross` one column of several rows.
#pragma once

#include <algorithm>

#include "cpu/activation.h"
#include "cpu/lines.h"
#include "row_norm/call.h"

namespace ridgeline::row_norm::RIDGELINE_ISA {

using namespace cpu::RIDGELINE_ISA;

/// A tile's values, in whole vectors: in a tensor's own memory, or in a buffer.
template <class A>
struct Lines {
  A* data;
  int64_t pitch;
};

/// A vector's place in a tile. It reads the values that belong there from any kind of array.
template <class A, bool kAcross>
struct Place {
  int64_t line, i;

  RIDGELINE_INLINE Vector<A> of(Lines<A> tile) const {
    return load(tile.data + line * tile.pitch + i);
  }
  RIDGELINE_INLINE Vector<A> of_row(const A* by_row) const {
    return kAcross ? load(by_row + i) : by_row[line];
  }
  RIDGELINE_INLINE Vector<A> of_column(const A* by_column) const {
    return kAcross ? by_column[line] : load(by_column + i);
  }
};

/// Asks for a tensor's memory a little at each place, so that it arrives during the arithmetic.
struct Prefetcher {
  const std::byte* data;
  int64_t offset, line_bytes, element_bytes;

  RIDGELINE_INLINE void operator()(int64_t line, int64_t i) const {
    prefetch_at(data, offset + line * line_bytes + i * element_bytes);
  }
};

template <class A>
struct TwoTerms {
  Vector<A> first, second;

  RIDGELINE_INLINE void operator+=(const TwoTerms& other) {
    first += other.first;
    second += other.second;
  }
};

// The loops are not inlined, since a pass's many pointers would push their counters out of
// registers.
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

  Lines<A> in(Array<A>& buffer) const { return {buffer.data(), pitch_}; }

  /// The matrix's own memory if that will do, and otherwise the buffer's. Lines that lie far apart
  /// could evict each other from the cache.
  Lines<A> place_for(const Matrix& matrix, Array<A>& buffer) const {
    if (kAcross || !matrix || matrix.dtype != wide_dtype(matrix.dtype) || length_ != pitch_)
      return in(buffer);
    return {static_cast<A*>(call_.line(matrix, first_).data),
            line_bytes(matrix) / int64_t{sizeof(A)}};
  }

  Lines<A> read(const Matrix& matrix, Array<A>& buffer) const {
    const Lines<A> values = place_for(matrix, buffer);
    for (int64_t line = 0; values.data == buffer.data() && line < lines_; ++line) {
      read_line(line_of(matrix, line), length_, values.data + line * pitch_);
    }
    return values;
  }

  void write(Lines<A> values, const Matrix& matrix) const {
    if (!matrix || values.data == call_.line(matrix, first_).data) return;
    for (int64_t line = 0; line < lines_; ++line) {
      write_line(values.data + line * values.pitch, length_, line_of(matrix, line));
    }
  }

  /// A value for each row.
  Table statistics(const Matrix& matrix) const {
    return {call_.line(matrix, first_).data, matrix.dtype,
            matrix.row_bytes[0] / int64_t{sizeof(A)}};
  }

  /// For this tile, or a later one.
  Prefetcher prefetcher(const Matrix& matrix, int tiles_ahead) const {
    return {static_cast<const std::byte*>(call_.line(matrix, first_).data),
            tiles_ahead * rows_ * matrix.row_bytes[0], line_bytes(matrix),
            element_bytes(matrix.dtype)};
  }

  /// Sets `to` to `value(place)`, and returns it.
  template <class Value>
  [[gnu::noinline]] Lines<A> map(Lines<A> to, Value value) const {
    const int64_t lines = lines_, pitch = pitch_;
    for (int64_t line = 0; line < lines; ++line) {
#pragma GCC unroll 2
      for (int64_t i = 0; i < pitch; i += kLanes<A>) {
        store(to.data + line * to.pitch + i, value(Place{line, i}));
      }
    }
    return to;
  }

  /// These add up the two `terms(place)`.
  template <class Terms>
  void sum_rows(A* first, A* second, const Terms& terms) const {
    std::fill_n(first, rows_, 0);
    std::fill_n(second, rows_, 0);
    add_up<!kAcross>(first, second, terms);
  }
  template <class Terms>
  void add_to_columns(A* first, A* second, const Terms& terms) const {
    add_up<kAcross>(first, second, terms);
  }

 private:
  static int64_t rows_that_fit(int64_t width) {
    constexpr int64_t kElements = 1024, kAcrossRows = 128;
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
    requires kAlongLines
  [[gnu::noinline]] void add_up(A* first, A* second, Terms terms) const {
    // Four chains of additions hide their latency. Short stretches keep the rounding small.
    constexpr int64_t kStep = 4 * kLanes<A>, kStretch = 64 * kStep;
    const int64_t lines = lines_, length = length_;
    for (int64_t line = 0; line < lines; ++line) {
      for (int64_t i = 0; i < length;) {
        const int64_t end = std::min(i + kStretch, length);
        TwoTerms<A> a{0, 0}, b = a, c = a, d = a;
        for (; i + kStep <= end; i += kStep) {
          a += terms(Place{line, i});
          b += terms(Place{line, i + kLanes<A>});
          c += terms(Place{line, i + 2 * kLanes<A>});
          d += terms(Place{line, i + 3 * kLanes<A>});
        }
        for (; i < end; i += kLanes<A>) {
          const TwoTerms<A> own = terms(Place{line, i});
          const int count = static_cast<int>(end - i);
          a += {own.first.first(count), own.second.first(count)};
        }
        first[line] += add_lanes((a.first + b.first + (c.first + d.first)).raw);
        second[line] += add_lanes((a.second + b.second + (c.second + d.second)).raw);
      }
    }
  }

  template <bool kAlongLines, class Terms>
    requires(!kAlongLines)
  [[gnu::noinline]] void add_up(A* first, A* second, Terms terms) const {
    const int64_t lines = lines_, pitch = pitch_;
    const auto add = [=](int64_t i, const TwoTerms<A>& totals) {
      store(first + i, load(first + i) + totals.first);
      store(second + i, load(second + i) + totals.second);
    };
    int64_t i = 0;
    for (; i + 2 * kLanes<A> <= pitch; i += 2 * kLanes<A>) {
      TwoTerms<A> a{0, 0}, b = a;
      for (int64_t line = 0; line < lines; ++line) {
        a += terms(Place{line, i});
        b += terms(Place{line, i + kLanes<A>});
      }
      add(i, a);
      add(i + kLanes<A>, b);
    }
    if (i == pitch) return;
    TwoTerms<A> last{0, 0};
    for (int64_t line = 0; line < lines; ++line) last += terms(Place{line, i});
    add(i, last);
  }

  const Problem& call_;
  int64_t most_rows_, first_ = 0, rows_ = 0, lines_ = 0, length_ = 0, pitch_ = 0;
};

/// These work in buffers. The second takes the gradient back through the activation.
template <class A>
void activate(const Problem& call, int64_t size, A* z) {
  with_norm_activation(call.activation, Vector<A>(static_cast<A>(call.negative_slope)),
                       [=](auto function) {
                         for (int64_t i = 0; i < size; i += kLanes<A>)
                           store(z + i, function.value(load(z + i)));
                       });
}

template <class A>
void through_activation(const Problem& call, int64_t size, const A* z, A* grad) {
  with_norm_activation(call.activation, Vector<A>(static_cast<A>(call.negative_slope)),
                       [=](auto function) {
                         for (int64_t i = 0; i < size; i += kLanes<A>)
                           store(grad + i, function.chain(load(z + i), load(grad + i)));
                       });
}

}  // namespace ridgeline::row_norm::RIDGELINE_ISA
