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

  /// Returns whether this thread has rows in that tile of the segment.
  __device__ __forceinline__ bool move_to(int64_t tile) {
    const int64_t own = tile * lane.groups + lane.group, run = own * kUnit / call_.inner;
    unit_ = static_cast<int>(own - run * packs_.units);
    run_ = segment_ * call_.segment_rows + run * call_.inner;
    const bool inside = own * kUnit < call_.segment_rows;
    width_ = inside ? static_cast<int>(call_.width) : 0;
    return inside;
  }

  __device__ __forceinline__ void fill_columns() const {
    const int64_t segment = segment_ * call_.segment_rows;
    for (int column = threadIdx.x; column < call_.width; column += pitch()) {
      const Affine<float> own = call_.segment_affine<float>(segment, column);
      columns()[column] = {own.gain, own.offset, call_.input_bias.columns().get<float>(0, column)};
    }
    __syncthreads();
  }

  /// Calls `visit(slot, column)` for this thread's columns.
  template <class Visit>
  __device__ __forceinline__ void for_each_column(const Visit& visit) const {
    uint4* slot = reinterpret_cast<uint4*>(cuda::aligned_shared_memory()) + threadIdx.x;
#pragma unroll 1
    for (int column = lane.index; column < width_; column += lane.count) {
      visit(slot, column);
      slot += slots_ * pitch();
    }
  }

  /// Starts to copy the matrix into the slots from `first_slot` on.
  __device__ __forceinline__ void stage(const Matrix& matrix, int first_slot) const {
    Walk walk = start(matrix);
    for_each_column([&](uint4* slot, int) {
      packs_.stage(slot + first_slot * pitch(), pitch(), walk.next(), unit_);
    });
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

  // After the slots, shared memory holds the columns' parameters, room for sums, and the caller's.
  __device__ __forceinline__ int pitch() const { return static_cast<int>(blockDim.x); }
  __device__ __forceinline__ Column* columns() const {
    return reinterpret_cast<Column*>(cuda::aligned_shared_memory()) +
           plan_.units * slots_ * pitch();
  }
  __device__ __forceinline__ float* rest() const { return exchange() + kUnit * pitch(); }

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

/// A block takes every so many tiles of a segment. A thread keeps its own sums over rows in shared
/// memory, as [sum][unit][thread].
template <class Access>
__global__ void __launch_bounds__(kMostThreads, 1)
    differentiate_across(const __grid_constant__ BackwardCall call,
                         const __grid_constant__ Access packs, const __grid_constant__ Plan plan) {
  using Unit = Eight;
  const int grad_slot = slots_of(call.input);
  AcrossTile tile(call, packs, plan, grad_slot + grad_slots(call));
  const int pitch = tile.pitch(), totals_pitch = plan.units * pitch;
  for (int i = threadIdx.x; i < call.sums * totals_pitch; i += pitch) tile.rest()[i] = 0;
  const auto add_to_total = [&](int sum, int column, float term) {
    const int k = column >> plan.lanes.bits;
    if (sum < call.sums) tile.rest()[sum * totals_pitch + k * pitch + threadIdx.x] += term;
  };
  prefetch_parameters(call);
  cuda::wait_for_previous_kernel();
  cuda::allow_next_kernel();
  tile.fill_columns();

  const bool wide_grad = Access::is_wide(call.grad_output.dtype);
  const bool activates = call.activation != Activation::none;
  for (int64_t number = tile.first_tile; number * tile.lane.groups * kUnit < call.segment_rows;
       number += plan.chunks) {
    tile.move_to(number);
    tile.stage(call.input, 0);
    tile.stage(call.grad_output, grad_slot);
    cuda::close_copy_group();
    const Unit inverse = tile.load_statistic(call.inverse_deviation);
    Unit offset = tile.load_statistic(call.mean);
    Unit::each([&](int i) { offset[i] *= -inverse[i]; });
    const auto normalised = [&](const uint4* slot, int column) {
      Unit y = tile.input(slot, column);
      Unit::each([&](int i) { y[i] = y[i] * inverse[i] + offset[i]; });
      return y;
    };
    cuda::wait_for_copy_groups(0);

    Unit dy_y{}, dy{};
    tile.for_each_column([&](uint4* slot, int column) {
      const Column own = tile.columns()[column];
      const Unit y = normalised(slot, column);
      Unit dz = Access::read(slot + grad_slot * pitch, pitch, wide_grad);
      if (activates) {
        Unit z;
        Unit::each([&](int i) { z[i] = y[i] * own.gain + own.offset; });
        through_activation(call, z, dz);
        write_floats(slot + grad_slot * pitch, pitch, dz);
      }
      float dz_y = 0, dz_total = 0;
      Unit::each([&](int i) {
        const float product = dz[i] * y[i];
        dz_y += product;
        dz_total += dz[i];
        dy_y[i] += product * own.gain;
        dy[i] += dz[i] * own.gain;
      });
      add_to_total(kDzY, column, dz_y);
      add_to_total(kDz, column, dz_total);
    });
    tile.sum_over_columns(dy_y);
    if (call.centred) tile.sum_over_columns(dy);

    RowGradient<float> gradients[kUnit];
    Unit::each([&](int i) { gradients[i] = {call, inverse[i], dy_y[i], dy[i]}; });
    tile.write(call.grad_input, [&](const uint4* slot, int column) {
      const float gain = tile.columns()[column].gain;
      const Unit y = normalised(slot, column);
      Unit dx = Access::read(slot + grad_slot * pitch, pitch, wide_grad || activates);
      Unit::each([&](int i) { dx[i] = gradients[i](dx[i] * gain, y[i]); });
      if (call.sums > kDx) {
        float total = 0;
        Unit::each([&](int i) { total += dx[i]; });
        add_to_total(kDx, column, total);
      }
      return dx;
    });
  }

  __syncthreads();
  for (int sum = 0; sum < call.sums; ++sum) {
    for (int column = threadIdx.x; column < call.width; column += pitch) {
      const float* terms = tile.rest() + sum * totals_pitch + column * tile.lane.groups;
      float total = 0;
      for (int group = 0; group < tile.lane.groups; ++group) total += terms[group];
      call.partial<float>(blockIdx.x, sum)[column] = total;
    }
  }
}

}  // namespace ridgeline::row_norm
