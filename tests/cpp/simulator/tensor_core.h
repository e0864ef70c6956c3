// What both sparse instructions compute, from the PTX manual's layouts and not from the packing.
#pragma once

#include "core/number.h"
#include "cuda/ptx.cuh"

namespace ridgeline::simulator {

/// One thread's part of a step. Word 0 of each lane holds its codes.
template <class T>
class Step {
 public:
  Step(const WarpWords& lanes, int selector) {
    for (int half = 0; half < 2; ++half) {
      for (int group = 0; group < kStored / 2; ++group) {
        const int holder = sizeof(T) == 2 ? 2 * selector + group / 4 : half + group / 8 * 2;
        const int shift = sizeof(T) == 2 ? 16 * half + group % 4 * 4 : group % 8 * 4;
        const int code = lanes[lane_ / 4 * 4 + holder][0] >> shift & 0xf;
        require(code % 4 < code / 4, "an illegal code");
        columns_[half][2 * group] = 4 * group + code % 4;
        columns_[half][2 * group + 1] = 4 * group + code / 4;
      }
    }
  }

  /// What is added to the thread's sum `index`. `a` and `b` give the address of a byte of one of
  /// the warp's 16 rows, and of a column.
  template <class A, class B>
  double product(int index, const A& a, const B& b) const {
    const int half = index / 2 % 2;
    const int row = lane_ / 4 + 8 * half, column = index / 4 * 8 + lane_ % 4 * 2 + index % 2;
    double sum = 0;
    for (int i = 0; i < kStored; ++i) {
      sum += value(a(row, i * sizeof(T))) * value(b(column, columns_[half][i] * sizeof(T)));
    }
    return sum;
  }

 private:
  static constexpr int kStored = 32 / sizeof(T);

  static double value(const std::byte* at) { return widen(*reinterpret_cast<const T*>(at)); }

  int lane_ = threadIdx.x % 32;
  int columns_[2][kStored] = {};
};

}  // namespace ridgeline::simulator
