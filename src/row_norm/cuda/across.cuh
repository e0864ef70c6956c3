// Across the channels of a channels-first tensor. A unit is eight neighbouring rows in one column,
// and a tile is a few such units in all columns. A thread keeps every so many columns of one unit
// in slots of shared memory that only it touches, and walks them once for each sum.
#pragma once

#include "row_norm/cuda/access.cuh"

namespace ridgeline::row_norm {

struct alignas(kPackBytes) Column {
  float gain, offset, input_bias;
};

/// `packs` describes a run of neighbouring rows.
template <class Access>
class AcrossTile {
 public:
  using Unit = Eight;

  /// `slots` is the number for each of a thread's units.
  __device__ __forceinline__ AcrossTile(const Problem& call, const Access& packs, const Plan& plan,
                                        int slots)
      : lane(plan.lanes), call_(call), packs_(packs), plan_(plan), slots_(slots) {
    segment_ = blockIdx.x / static_cast<unsigned>(plan.chunks);
    first_tile = blockIdx.x % static_cast<unsigned>(plan.chunks);
  }

  /// A thread whose rows are past the segment's end has no columns.
  __device__ __forceinline__ void move_to(int64_t tile) {
    const int64_t own = tile * lane.groups + lane.group, run = own * kUnit / call_.inner;
    unit_ = static_cast<int>(own - run * packs_.units);
    run_ = segment_ * call_.segment_rows + run * call_.inner;
    width_ = own * kUnit < call_.segment_rows ? static_cast<int>(call_.width) : 0;
  }

  __device__ __forceinline__ void fill_columns() const {
    const int64_t segment = segment_ * call_.segment_rows;
    for (int column = threadIdx.x; column < call_.width; column += pitch()) {
      const Affine<float> own = call_.segment_affine<float>(segment, column);
      columns()[column] = {own.gain, own.offset, call_.input_bias.columns().get<float>(0, column)};
    }
    __syncthreads();
  }

  /// The first for its `k`th column.
  __device__ __forceinline__ uint4* slots_of_thread(int thread, int k) const {
    return reinterpret_cast<uint4*>(cuda::aligned_shared_memory()) + k * slots_ * pitch() + thread;
  }

  /// Calls `visit(slot, column)` for this thread's columns.
  template <class Visit>
  __device__ __forceinline__ void for_each_column(const Visit& visit) const {
    uint4* slot = slots_of_thread(threadIdx.x, 0);
#pragma unroll 1
    for (int column = lane.index; column < width_; column += lane.count) {
      visit(slot, column);
      slot += slots_ * pitch();
    }
  }

  /// Starts to copy the matrix into the slots at this distance from the first.
  __device__ __forceinline__ void stage(const Matrix& matrix, int distance) const {
    Walk walk = start(matrix);
    for_each_column(
        [&](uint4* slot, int) { packs_.stage(slot + distance, pitch(), walk.next(), unit_); });
  }

  /// Stores `compute(slot, column)`, if the matrix is present.
  template <class Compute>
  __device__ __forceinline__ void write(const Matrix& matrix, const Compute& compute) const {
    Walk walk = start(matrix);
    for_each_column([&](uint4* slot, int column) {
      const Unit values = compute(slot, column);
      if (matrix) packs_.store(walk.next(), unit_, values);
    });
  }

  __device__ __forceinline__ Unit input(const uint4* slot, int column) const {
    Unit x = Access::read(slot, pitch(), Access::is_wide(call_.input.dtype));
    if (call_.input_bias) {
      const float bias = columns()[column].input_bias;
      Unit::each([&](int i) { x[i] += bias; });
    }
    return x;
  }

  __device__ __forceinline__ Unit load_statistic(const Matrix& matrix) const {
    return matrix && width_ > 0
               ? packs_.load({call_.line(matrix, run_).data, DType::float32}, unit_)
               : Unit{};
  }

  __device__ __forceinline__ void store_statistic(const Matrix& matrix, const Unit& values) const {
    if (matrix && width_ > 0 && lane.index == 0)
      packs_.store_floats(call_.line(matrix, run_).data, unit_, values);
  }

  __device__ __forceinline__ void sum_over_columns(Unit& values) const {
    cuda::sum_lanes(values.at, plan_.lanes, exchange());
    __syncthreads();
  }

  // After the slots, shared memory holds the columns' parameters, and room for sums.
  __device__ __forceinline__ int pitch() const { return static_cast<int>(blockDim.x); }
  __device__ __forceinline__ Column* columns() const {
    return reinterpret_cast<Column*>(slots_of_thread(0, plan_.units));
  }

  Lane lane;
  int64_t first_tile;

 private:
  struct Walk {
    Table line;
    int64_t bytes;

    __device__ __forceinline__ Table next() {
      const Table present = line;
      line.data = static_cast<std::byte*>(line.data) + bytes;
      return present;
    }
  };

  __device__ __forceinline__ Walk start(const Matrix& matrix) const {
    const int64_t bytes = matrix.column_stride * 2 * slots_of(matrix);
    Table line = call_.line(matrix, run_);
    line.data = static_cast<std::byte*>(line.data) + lane.index * bytes;
    return {line, bytes * lane.count};
  }

  __device__ __forceinline__ float* exchange() const {
    return reinterpret_cast<float*>(columns() + call_.width);
  }

  const Problem& call_;
  const Access& packs_;
  const Plan& plan_;
  int slots_, unit_ = 0, width_ = 0;
  int64_t segment_;
  int64_t run_ = 0;
};

template <class Access>
__global__ void __launch_bounds__(kMostThreads, 2)
    normalise_across(const __grid_constant__ ForwardCall call, const __grid_constant__ Access packs,
                     const __grid_constant__ Plan plan) {
  using Unit = Eight;
  AcrossTile tile(call, packs, plan, slots_of(call.input));
  tile.move_to(tile.first_tile);
  cuda::wait_for_previous_kernel();
  cuda::allow_next_kernel();
  tile.stage(call.input, 0);
  cuda::close_copy_group();
  tile.fill_columns();
  cuda::wait_for_copy_groups(0);

  const float share = static_cast<float>(call.share);
  Unit mean{}, correction{}, inverse{};
  if (call.centred) {
    tile.for_each_column([&](const uint4* slot, int column) {
      const Unit x = tile.input(slot, column);
      Unit::each([&](int i) { mean[i] += x[i]; });
    });
    tile.sum_over_columns(mean);
    Unit::each([&](int i) { mean[i] *= share; });
  }
  tile.for_each_column([&](const uint4* slot, int column) {
    Unit x = tile.input(slot, column);
    if (call.centred) Unit::each([&](int i) { correction[i] += x[i] -= mean[i]; });
    Unit::each([&](int i) { inverse[i] += x[i] * x[i]; });
  });
  if (call.centred) tile.sum_over_columns(correction);
  tile.sum_over_columns(inverse);
  Unit::each([&](int i) {
    correction[i] *= share;
    mean[i] += correction[i];
    inverse[i] = call.invert(inverse[i] * share - correction[i] * correction[i]);
  });
  tile.store_statistic(call.inverse_deviation, inverse);
  tile.store_statistic(call.mean, mean);

  with_activator<float>(call, [&](const auto& activate) {
    tile.write(call.output, [&](const uint4* slot, int column) {
      const Column own = tile.columns()[column];
      Unit z = tile.input(slot, column);
      Unit::each([&](int i) { z[i] = (z[i] - mean[i]) * inverse[i] * own.gain + own.offset; });
      activate(z);
      return z;
    });
  });
}

/// A block takes every so many tiles of a segment. A unit's slots hold the input, the gradient, and
/// this thread's sums over rows for that column.
template <class Access>
class BackwardAcross {
 public:
  using Unit = Eight;
  using Totals = Values<float, 4>;

  __device__ __forceinline__ BackwardAcross(const BackwardCall& call, const Access& packs,
                                            const Plan& plan)
      : call_(call),
        plan_(plan),
        tile_(call, packs, plan, across_backward_slots(call)),
        grads_(slots_of(call.input) * tile_.pitch()),
        totals_(grads_ + grad_slots(call) * tile_.pitch()) {}

  __device__ __forceinline__ void run() {
    for (int k = 0; k < plan_.units; ++k) tile_.slots_of_thread(threadIdx.x, k)[totals_] = {};
    tile_.fill_columns();
    for (int64_t number = tile_.first_tile; number * tile_.lane.groups * kUnit < call_.segment_rows;
         number += plan_.chunks) {
      tile_.move_to(number);
      load();
      Unit dy_y{}, dy{};
      with_norm_activation(call_.activation, static_cast<float>(call_.negative_slope),
                           [&](auto function) { add_up(function, dy_y, dy); });
      tile_.sum_over_columns(dy_y);
      if (call_.centred) tile_.sum_over_columns(dy);
      write_gradient(dy_y, dy);
    }
    write_partials();
  }

 private:
  __device__ __forceinline__ void load() {
    tile_.stage(call_.input, 0);
    tile_.stage(call_.grad_output, grads_);
    cuda::close_copy_group();
    inverse_ = tile_.load_statistic(call_.inverse_deviation);
    offset_ = tile_.load_statistic(call_.mean);
    Unit::each([&](int i) { offset_[i] *= -inverse_[i]; });
    cuda::wait_for_copy_groups(0);
  }

  __device__ __forceinline__ Unit normalised(const uint4* slot, int column) const {
    Unit y = tile_.input(slot, column);
    Unit::each([&](int i) { y[i] = y[i] * inverse_[i] + offset_[i]; });
    return y;
  }

  template <class Function>
  __device__ __forceinline__ void add_up(Function function, Unit& dy_y, Unit& dy) const {
    tile_.for_each_column([&](uint4* slot, int column) {
      const Column own = tile_.columns()[column];
      const Unit y = normalised(slot, column);
      Unit dz =
          Access::read(slot + grads_, tile_.pitch(), Access::is_wide(call_.grad_output.dtype));
      auto totals = std::bit_cast<Totals>(slot[totals_]);
      Unit::each([&](int i) {
        dz[i] = function.chain(y[i] * own.gain + own.offset, dz[i]);
        const float product = dz[i] * y[i];
        totals[kDzY] += product;
        totals[kDz] += dz[i];
        dy_y[i] += product * own.gain;
        dy[i] += dz[i] * own.gain;
      });
      slot[totals_] = std::bit_cast<uint4>(totals);
      if (!std::is_same_v<Function, Identity<float>>)
        write_floats(slot + grads_, tile_.pitch(), dz);
    });
  }

  __device__ __forceinline__ void write_gradient(const Unit& dy_y, const Unit& dy) const {
    RowGradient<float> gradients[kUnit];
    Unit::each([&](int i) { gradients[i] = {call_, inverse_[i], dy_y[i], dy[i]}; });
    const bool wide = grad_slots(call_) == 2;
    tile_.write(call_.grad_input, [&](uint4* slot, int column) {
      const float gain = tile_.columns()[column].gain;
      const Unit y = normalised(slot, column);
      Unit dx = Access::read(slot + grads_, tile_.pitch(), wide);
      Unit::each([&](int i) { dx[i] = gradients[i](dx[i] * gain, y[i]); });
      if (call_.sums > kDx) {
        auto totals = std::bit_cast<Totals>(slot[totals_]);
        Unit::each([&](int i) { totals[kDx] += dx[i]; });
        slot[totals_] = std::bit_cast<uint4>(totals);
      }
      return dx;
    });
  }

  __device__ __forceinline__ void write_partials() const {
    const Lane& lane = tile_.lane;
    __syncthreads();
    for (int column = threadIdx.x; column < call_.width; column += tile_.pitch()) {
      const uint4* slots =
          tile_.slots_of_thread(column % lane.count * lane.groups, column / lane.count);
      Totals all{};
      for (int group = 0; group < lane.groups; ++group) {
        const auto own = std::bit_cast<Totals>(slots[totals_ + group]);
        Totals::each([&](int sum) { all[sum] += own[sum]; });
      }
      Totals::each([&](int sum) {
        if (sum < call_.sums) call_.partial<float>(blockIdx.x, sum)[column] = all[sum];
      });
    }
  }

  const BackwardCall& call_;
  const Plan& plan_;
  AcrossTile<Access> tile_;
  int grads_, totals_;  // from a unit's first slot
  Unit inverse_, offset_;
};

template <class Access>
__global__ void __launch_bounds__(kMostThreads, 1)
    differentiate_across(const __grid_constant__ BackwardCall call,
                         const __grid_constant__ Access packs, const __grid_constant__ Plan plan) {
  prefetch_parameters(call);
  BackwardAcross<Access> across(call, packs, plan);
  cuda::wait_for_previous_kernel();
  cuda::allow_next_kernel();
  across.run();
}

}  // namespace ridgeline::row_norm
