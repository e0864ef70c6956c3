// Which GPU kernel takes a call, and how its work is divided among threads.
//
// A *unit* is what a thread moves at once: eight values, or two of float64.
#pragma once

#include "core/gpu.h"
#include "cuda/grid.h"
#include "row_norm/call.h"

namespace ridgeline::row_norm {

inline constexpr int kUnit = 8, kUnitOfDoubles = 2;
inline constexpr int kMostThreads = 512, kColumnThreads = 256;
/// Of a row, by the size of its arithmetic. That of float64 needs more registers.
constexpr int most_threads(int bytes) {
  return bytes == sizeof(double) ? kMostThreads / 2 : kMostThreads;
}

/// Units of a row that a thread keeps in registers. An input bias leaves backward room for one
/// less.
inline constexpr int kHeld = 4, kHeldScattered = 2;

constexpr int held_units(bool biased) { return biased ? kHeld - 1 : kHeld; }
inline bool is_biased(const BackwardCall& call) { return call.input_bias || call.grad_input_bias; }

/// The 16-byte slots that a unit takes in shared memory.
RIDGELINE_INLINE int slots_of(const Matrix& matrix) {
  return !matrix ? 0 : matrix.dtype == DType::float32 ? 2 : 1;
}

/// The gradient's slots are reused for the one before the activation, which is kept in float32.
RIDGELINE_INLINE int grad_slots(const BackwardCall& call) {
  return call.activation == Activation::none ? slots_of(call.grad_output) : 2;
}

/// The last has the sums over rows.
RIDGELINE_INLINE int across_backward_slots(const BackwardCall& call) {
  return slots_of(call.input) + grad_slots(call) + 1;
}

/// Where backward by rows has things in shared memory, in slots. See cuda/backward.cuh.
struct SharedLayout {
  int plane;
  /// In a warp's stage, which starts with the input, and the size of that stage.
  int grads, grad_sums, statistics, stage;
  /// In a warp's tables, which start with the gains, and the size of them all.
  int offsets, input_biases, tables;
  /// In the block, which starts with the stages.
  int first_table, exchange;
};

enum class Strategy : std::uint8_t {
  rows,    // a few threads keep a row on the chip
  across,  // a block keeps all columns of some neighbouring rows in shared memory
  split,   // backward for everything else: sums by row, and then a second read by column
};

struct Plan {
  Strategy strategy = Strategy::rows;
  bool packed = false;
  /// Packs allow large tensors of float32. One such kernel serves the rarer calls in any dtype.
  bool mixed = false;
  cuda::Grid grid{};
  /// The threads that share a row.
  cuda::Lanes lanes{};
  /// Of each segment.
  int64_t chunks = 1;
  /// Of a thread, in shared memory: its units, and the rows that it has room for.
  int units = 0, stages = 1;
  SharedLayout shared{};
  /// The second kernel of `split`, and its threads that share a column.
  cuda::Grid column_grid{};
  cuda::Lanes column_lanes{};
};

Plan make_plan(const ForwardCall& call, const Gpu& gpu);
Plan make_plan(const BackwardCall& call, const Gpu& gpu);

/// The threads that share a column when the partial sums are added up: `threads`, if there is room.
cuda::Lanes finishing_lanes(int64_t width, int64_t threads);

const char* name_of(Strategy strategy);

}  // namespace ridgeline::row_norm
