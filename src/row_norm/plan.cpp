#include "row_norm/plan.h"

#include <algorithm>
#include <bit>
#include <optional>

namespace ridgeline::row_norm {
namespace {

// Measured on an H100.
constexpr int kForwardThreads = 128;  // 256 lose up to 4%
constexpr int kStages = 2;            // one loses 10% on wide rows; a third gains nothing
constexpr int kBusyThreads = 256;     // of a multiprocessor, before a row gets more than it needs
/// A tile's units of rows, and the columns that one thread walks.
struct AcrossTuning {
  int units_of_rows, columns;
};
constexpr AcrossTuning kAcrossForward{16, 12};  // 8 units lose 6%
constexpr AcrossTuning kAcrossBackward{8, 6};   // 16 units lose up to 5%, and 12 columns 6%
/// The partial sums are added up by about so many blocks. With 32 a step takes up to 20% longer.
constexpr int kFinishingBlocks = 256;

int log2_above(int64_t count) {
  return static_cast<int>(
      std::bit_width(static_cast<std::uint64_t>(std::max<int64_t>(count, 1) - 1)));
}

int power_of_two(int64_t wanted, int most) {
  return 1 << log2_above(std::min<int64_t>(wanted, most));
}

bool any_float32(std::initializer_list<const Matrix*> matrices) {
  return std::ranges::any_of(matrices, [](const Matrix* each) { return slots_of(*each) == 2; });
}

/// Kernels count packed units in 32 bits.
bool takes_packs(const Problem& call) {
  return call.packed && (call.across ? int64_t{call.inner} : call.width) < 1 << 28;
}

int64_t units_of_row(const Problem& call) {
  return ceil_div(call.width, call.input.dtype == DType::float64 ? kUnitOfDoubles : kUnit);
}

/// Gives a row as few threads as can hold it, or more if the card would otherwise be idle.
void share_rows(Plan& plan, const Problem& call, const Gpu& gpu, int held, int least_threads) {
  const int64_t units = units_of_row(call);
  const int64_t to_fill = int64_t{gpu.multiprocessors} * kBusyThreads / call.rows;
  // Across rows, a warp's neighbouring threads take neighbouring rows.
  const int neighbours = call.across ? power_of_two(call.inner, cuda::kWarp) : 1;
  const int64_t wanted =
      std::max(ceil_div(units, held), std::min(units, std::max<int64_t>(to_fill, 2)));
  const int lanes =
      power_of_two(wanted, most_threads(element_bytes(wide_dtype(call.input.dtype))) / neighbours);
  plan.lanes = {log2_above(neighbours), log2_above(lanes)};
  plan.grid.threads = std::max(lanes * neighbours, least_threads);
  plan.grid.blocks = ceil_div(call.rows, plan.grid.threads / lanes);
  plan.units = static_cast<int>(std::min<int64_t>(ceil_div(units, lanes), kHeld + 1));
}

/// Returns the tiles of a segment.
int64_t share_across(Plan& plan, const Problem& call, AcrossTuning tuning) {
  const int lanes = std::max(
      power_of_two(ceil_div(call.width, tuning.columns), kMostThreads / tuning.units_of_rows),
      cuda::kWarp / tuning.units_of_rows);
  plan.strategy = Strategy::across;
  plan.lanes = {log2_above(tuning.units_of_rows), log2_above(lanes)};
  plan.grid.threads = lanes * tuning.units_of_rows;
  plan.units = static_cast<int>(ceil_div(call.width, lanes));
  return ceil_div(call.segment_rows / kUnit, tuning.units_of_rows);
}

/// A column's gain, offset and input bias, and room to add up a unit over the block.
int64_t across_extra_bytes(const Plan& plan, const Problem& call) {
  return call.width * kPackBytes + plan.grid.threads * kUnit * int64_t{sizeof(float)};
}

/// Blocks that a multiprocessor has shared memory for.
int64_t reserve_shared(Plan& plan, const Gpu& gpu, int64_t bytes) {
  plan.grid.shared_bytes = static_cast<int>(std::min<int64_t>(bytes, gpu.shared_bytes));
  return gpu.shared_bytes / (bytes + kDriverSharedBytes);
}

/// One wave of blocks, or several if the segments would leave a third of it empty.
void divide_segments(Plan& plan, const Problem& call, const Gpu& gpu, int64_t tiles, int64_t room) {
  // Backward's registers allow a multiprocessor `kMostThreads`.
  const int64_t resident =
      std::min<int64_t>(room, kMostThreads / plan.grid.threads) * gpu.multiprocessors;
  const bool fills = 3 * (resident - resident % call.segments) >= 2 * resident;
  const int64_t waves = fills ? 1 : 4;
  plan.chunks = std::clamp<int64_t>(waves * resident / call.segments, 1, tiles);
  plan.chunks = ceil_div(tiles, ceil_div(tiles, plan.chunks));
  plan.grid.blocks = call.segments * plan.chunks;
}

/// Returns the slots that it takes in all.
int lay_out_shared(Plan& plan, const BackwardCall& call) {
  SharedLayout& at = plan.shared;
  at.plane = plan.units * cuda::kWarp;
  at.grads = slots_of(call.input) * at.plane;
  at.grad_sums = at.grads + grad_slots(call) * at.plane;
  at.statistics = at.grad_sums + slots_of(call.grad_sum) * at.plane;
  at.stage = at.statistics + cuda::kWarp;
  at.offsets = 2 * at.plane;
  at.input_biases = at.offsets + (call.activation != Activation::none ? 2 * at.plane : 0);
  at.tables = at.input_biases + (is_biased(call) ? 2 * at.plane : 0);
  at.first_table = plan.grid.threads / cuda::kWarp * plan.stages * at.stage;
  at.exchange =
      at.first_table + static_cast<int>(ceil_div(1 << plan.lanes.bits, cuda::kWarp)) * at.tables;
  return at.exchange + plan.grid.threads;  // two sums a thread, twice
}

std::optional<Plan> backward_by_rows(Plan plan, const BackwardCall& call, const Gpu& gpu) {
  const int held = held_units(is_biased(call));
  share_rows(plan, call, gpu, held, kMostThreads);
  if (plan.units > held) return {};
  const int threads = plan.grid.threads;
  for (plan.stages = kStages; plan.stages > 0; --plan.stages) {
    const int64_t blocks =
        reserve_shared(plan, gpu, int64_t{lay_out_shared(plan, call)} * kPackBytes);
    if (blocks == 0) continue;
    divide_segments(plan, call, gpu, ceil_div(call.segment_rows, threads >> plan.lanes.bits),
                    blocks);
    return plan;
  }
  return {};
}

std::optional<Plan> backward_across(Plan plan, const BackwardCall& call, const Gpu& gpu) {
  if (call.grad_sum || call.grad_add) return {};
  const int64_t tiles = share_across(plan, call, kAcrossBackward);
  const int64_t unit_bytes = int64_t{across_backward_slots(call)} * kPackBytes;
  const int threads = plan.grid.threads;
  const int64_t blocks =
      reserve_shared(plan, gpu, unit_bytes * threads * plan.units + across_extra_bytes(plan, call));
  if (blocks == 0) return {};
  divide_segments(plan, call, gpu, tiles, blocks);
  return plan;
}

Plan backward_split(Plan plan, const BackwardCall& call, const Gpu& gpu) {
  plan.strategy = Strategy::split;
  plan.packed &= !call.across;
  share_rows(plan, call, gpu, kHeld, kForwardThreads);

  const int64_t units = units_of_row(call);
  const int neighbours = power_of_two(call.across ? int64_t{call.inner} : units, cuda::kWarp);
  const int lanes = call.across ? neighbours : kColumnThreads / neighbours;
  plan.column_lanes = {call.across ? 0 : log2_above(neighbours), log2_above(lanes)};
  const int64_t strips = ceil_div(units, kColumnThreads / lanes);
  constexpr int kLeastRows = 4;  // of a thread
  const int64_t wanted = ceil_div(8 * gpu.multiprocessors, strips * call.segments);
  plan.chunks = std::min(wanted, ceil_div(call.segment_rows, lanes * kLeastRows));
  plan.column_grid = {call.segments * plan.chunks * strips, kColumnThreads};
  return plan;
}

}  // namespace

Plan make_plan(const ForwardCall& call, const Gpu& gpu) {
  Plan plan{.packed = takes_packs(call),
            .mixed = any_float32({&call.input, &call.add, &call.output})};
  if (Plan across = plan;
      plan.packed && call.across && !call.modulated_by_row && !call.add && !call.sum) {
    across.chunks = share_across(across, call, kAcrossForward);
    across.grid.blocks = call.segments * across.chunks;
    const int64_t slots = int64_t{across.grid.threads} * across.units * slots_of(call.input);
    if (reserve_shared(across, gpu, slots * kPackBytes + across_extra_bytes(across, call)) > 0) {
      return across;
    }
  }
  plan.packed &= !call.across;
  share_rows(plan, call, gpu, plan.packed ? kHeld : kHeldScattered, kForwardThreads);
  return plan;
}

Plan make_plan(const BackwardCall& call, const Gpu& gpu) {
  const Plan plan{.packed = takes_packs(call),
                  .mixed = call.grad_add || any_float32({&call.input, &call.grad_output,
                                                         &call.grad_sum, &call.grad_input})};
  if (plan.packed && !call.modulated_by_row) {
    const auto found = (call.across ? backward_across : backward_by_rows)(plan, call, gpu);
    if (found) return *found;
  }
  return backward_split(plan, call, gpu);
}

cuda::Lanes finishing_lanes(int64_t width, int64_t threads) {
  // Neighbouring threads take neighbouring columns, a sector of them at least.
  const int64_t columns = std::clamp<int64_t>(width / kFinishingBlocks, 8, kMostThreads);
  const int most = kMostThreads >> log2_above(columns);
  const int bits = log2_above(power_of_two(threads, most));
  return {log2_above(kMostThreads) - bits, bits};
}

const char* name_of(Strategy strategy) {
  return strategy == Strategy::rows ? "rows" : strategy == Strategy::across ? "across" : "split";
}

}  // namespace ridgeline::row_norm
