// For kernels that learn their tensors' dtypes at run time: they widen a contiguous line into a
// buffer, work there, and narrow it again.
#pragma once

#include <algorithm>
#include <vector>

#include "core/table.h"
#include "cpu/vector.h"

namespace ridgeline::cpu::RIDGELINE_ISA {

/// Numbers in whole vectors.
template <class A>
class Array {
 public:
  explicit Array(int64_t size) : vectors_(ceil_div(size, kLanes<A>), A{0}) {}

  A* data() { return reinterpret_cast<A*>(vectors_.data()); }
  A& operator[](int64_t i) { return data()[i]; }
  void fill(A value) { std::ranges::fill(vectors_, Vector<A>(value)); }

 private:
  std::vector<Vector<A>> vectors_;
};

/// Calls `visit` with the memory as its own type.
template <class A, class Visit>
RIDGELINE_INLINE void with_elements(const Table& table, const Visit& visit) {
  if constexpr (std::is_same_v<A, float>) {
    if (table.dtype == DType::float16) return visit(static_cast<Half*>(table.data));
    if (table.dtype == DType::bfloat16) return visit(static_cast<BFloat16*>(table.data));
  }
  visit(static_cast<A*>(table.data));
}

/// Fills the rest of the last vector with zeros.
template <class A>
void read_line(const Table& from, int64_t length, A* to) {
  with_elements<A>(from, [&](const auto* elements) {
    for_each_vector<A>(length,
                       [&](int64_t i, int count) { store(to + i, load(elements + i, count)); });
  });
}

template <class A>
void write_line(const A* from, int64_t length, const Table& to) {
  with_elements<A>(to, [&](auto* elements) {
    for_each_vector<A>(length,
                       [&](int64_t i, int count) { store(elements + i, load(from + i), count); });
  });
}

}  // namespace ridgeline::cpu::RIDGELINE_ISA
