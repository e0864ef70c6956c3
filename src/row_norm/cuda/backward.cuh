// Backward in one pass. A block takes every so many tiles of one segment's rows. Each thread owns a
// few units of columns, whose sums over rows it keeps in registers. It copies its share of the next
// rows into slots of shared memory that no other thread touches, so copies need no barrier.
#pragma once

#include "row_norm/cuda/access.cuh"

namespace ridgeline::row_norm {

/// Shared memory is made of *planes*, each with a slot for every unit of every thread in a warp. So
/// a unit's slot is at a constant distance from the first. The slots of units past the end of the
/// row hold zeros, which keeps branches out of the arithmetic.
template <class Access, bool kBiased>
class BackwardRows {
 public:
  using Unit = Eight;
  static constexpr int kUnits = held_units(kBiased), kKept = kBiased ? kSums : kSums - 1;

  __device__ __forceinline__ BackwardRows(const BackwardCall& call, const Access& packs,
                                          const Plan& plan)
      : call_(call), packs_(packs), plan_(plan), layout_(plan.shared), lane_(plan.lanes) {
    const auto chunks = static_cast<unsigned>(plan.chunks);
    const int64_t segment = blockIdx.x / chunks;
    first_row_ = segment * call.segment_rows + int64_t{blockIdx.x % chunks} * lane_.groups;
    end_row_ = (segment + 1) * call.segment_rows;
    slots_ = first_slot(threadIdx.x, plan.stages * layout_.stage);
    gains_ = first_slot(lane_.index, layout_.tables) + layout_.first_table;
  }

  __device__ __forceinline__ void run() {
    const int64_t stride = plan_.chunks * lane_.groups;
    if (lane_.index + (plan_.units - 1) * lane_.count >= packs_.units) {
      for (int i = 0; i < plan_.stages * layout_.stage; i += cuda::kWarp) slots_[i] = {};
    }
#pragma unroll 1
    for (int stage = 0; stage < plan_.stages; ++stage) {
      start_copies(slots_ + stage * layout_.stage, first_row_ + stage * stride + lane_.group);
    }
    fill_tables();
    __syncthreads();

    auto* exchange = reinterpret_cast<float*>(shared() + layout_.exchange);
    int stage = 0, turn = 0;
    for (int64_t tile = first_row_; tile < end_row_; tile += stride, turn ^= 1) {
      const int64_t row = tile + lane_.group;
      uint4* slots = slots_ + stage * layout_.stage;
      cuda::wait_for_copy_groups(plan_.stages - 1);
      float sums[2] = {};
      if (row < end_row_) add_up(slots, sums);
      cuda::sum_lanes(sums, plan_.lanes, exchange + 2 * turn * blockDim.x);
      if (row < end_row_) write_gradient(slots, row, sums);
      start_copies(slots, row + plan_.stages * stride);
      stage = stage + 1 == plan_.stages ? 0 : stage + 1;
    }
#pragma unroll
    for (int sum = 0; sum < kKept; ++sum) {
      if (sum < call_.sums) write_partial(sum);
    }
  }

 private:
  static __device__ __forceinline__ uint4* shared() {
    return reinterpret_cast<uint4*>(cuda::aligned_shared_memory());
  }
  static __device__ __forceinline__ uint4* first_slot(unsigned thread, int slots_of_warp) {
    return shared() + thread / cuda::kWarp * slots_of_warp + thread % cuda::kWarp;
  }

  __device__ __forceinline__ bool activates() const { return call_.activation != Activation::none; }
  __device__ __forceinline__ int own_unit(int k) const { return lane_.index + k * lane_.count; }

  template <class Visit>
  __device__ __forceinline__ void for_each_held(const Visit& visit) const {
#pragma unroll
    for (int k = 0; k < kUnits; ++k) {
      if (k < plan_.units) visit(k, k * cuda::kWarp);
    }
  }

  __device__ __forceinline__ Unit read(const uint4* slot, bool wide) const {
    return Access::read(slot, layout_.plane, wide);
  }

  __device__ __forceinline__ void fill_tables() const {
#pragma unroll 1
    for (int k = lane_.group; k < plan_.units; k += lane_.groups) {
      uint4* slot = gains_ + k * cuda::kWarp;
      const Parameters<Access> parameters(call_, packs_, min(own_unit(k), packs_.units - 1));
      const Affine<Unit> affine = parameters.modulated(first_row_);
      write_floats(slot, layout_.plane, affine.gain);
      if (activates()) write_floats(slot + layout_.offsets, layout_.plane, affine.offset);
      if (kBiased) write_floats(slot + layout_.input_biases, layout_.plane, parameters.input_bias);
    }
  }

  __device__ __forceinline__ void start_copies(uint4* slots, int64_t row) const {
    if (row < end_row_) {
      const auto stage = [&](const Matrix& matrix, uint4* first) {
        const Table line = call_.line(matrix, row);
        for_each_held([&](int k, int slot) {
          if (own_unit(k) < packs_.units)
            packs_.stage(first + slot, layout_.plane, line, own_unit(k));
        });
      };
      stage(call_.input, slots);
      stage(call_.grad_output, slots + layout_.grads);
      if (call_.grad_sum) stage(call_.grad_sum, slots + layout_.grad_sums);
      auto* statistics = reinterpret_cast<float*>(slots + layout_.statistics);
      cuda::copy_value_async(statistics, call_.line(call_.inverse_deviation, row).data);
      if (call_.centred) cuda::copy_value_async(statistics + 1, call_.line(call_.mean, row).data);
    }
    cuda::close_copy_group();
  }

  /// What normalises this stage's row.
  __device__ __forceinline__ Affine<float> statistics(const uint4* slots) const {
    const auto saved = *reinterpret_cast<const float2*>(slots + layout_.statistics);
    return {saved.x, call_.centred ? -saved.y * saved.x : 0};
  }

  __device__ __forceinline__ Unit normalised(const uint4* slots, int slot,
                                             Affine<float> norm) const {
    Unit x = read(slots + slot, Access::is_wide(call_.input.dtype));
    if (kBiased) {
      const Unit bias = read(gains_ + layout_.input_biases + slot, true);
      Unit::each([&](int i) { x[i] += bias[i]; });
    }
    Unit::each([&](int i) { x[i] = x[i] * norm.gain + norm.offset; });
    return x;
  }

  __device__ __forceinline__ Unit gradient_before_activation(const uint4* slot) const {
    return read(slot + layout_.grads, activates() || Access::is_wide(call_.grad_output.dtype));
  }

  __device__ __forceinline__ void undo_activation(uint4* slots, Affine<float> norm) const {
#pragma unroll 1
    for (int k = 0; own_unit(k) < packs_.units; ++k) {
      const int slot = k * cuda::kWarp;
      const Unit y = normalised(slots, slot, norm), gain = read(gains_ + slot, true);
      Unit z = read(gains_ + layout_.offsets + slot, true);
      Unit::each([&](int i) { z[i] += y[i] * gain[i]; });
      Unit grad = read(slots + layout_.grads + slot, Access::is_wide(call_.grad_output.dtype));
      through_activation(call_, z, grad);
      write_floats(slots + layout_.grads + slot, layout_.plane, grad);
    }
  }

  __device__ __forceinline__ void add_up(uint4* slots, float (&sums)[2]) {
    const Affine<float> norm = statistics(slots);
    if (activates()) undo_activation(slots, norm);
    for_each_held([&](int k, int slot) {
      const Unit y = normalised(slots, slot, norm), gain = read(gains_ + slot, true);
      const Unit dz = gradient_before_activation(slots + slot);
      Unit::each([&](int i) {
        const float dy = dz[i] * gain[i];
        sums[0] += dy * y[i];
        sums[1] += dy;
        totals_[kDzY][k][i] += dz[i] * y[i];
        totals_[kDz][k][i] += dz[i];
      });
    });
  }

  __device__ __forceinline__ void write_gradient(const uint4* slots, int64_t row,
                                                 const float (&sums)[2]) {
    const Affine<float> norm = statistics(slots);
    const RowGradient<float> gradient(call_, norm.gain, sums[0], sums[1]);
    const Table grad_input = call_.line(call_.grad_input, row);
    for_each_held([&](int k, int slot) {
      const Unit y = normalised(slots, slot, norm), gain = read(gains_ + slot, true);
      Unit dx = gradient_before_activation(slots + slot);
      Unit::each([&](int i) { dx[i] = gradient(dx[i] * gain[i], y[i]); });
      if (call_.grad_sum) {
        const Unit other =
            read(slots + layout_.grad_sums + slot, Access::is_wide(call_.grad_sum.dtype));
        Unit::each([&](int i) { dx[i] += other[i]; });
      }
      if constexpr (kBiased) Unit::each([&](int i) { totals_[kDx][k][i] += dx[i]; });
      if (own_unit(k) >= packs_.units || !call_.grad_input) return;
      packs_.store(grad_input, own_unit(k), dx);
      if (Access::kMixed && call_.grad_add)
        packs_.store(call_.line(call_.grad_add, row), own_unit(k), dx);
    });
  }

  /// Adds up the groups' totals, in the memory that the stages no longer need.
  __device__ __forceinline__ void write_partial(int sum) const {
    const int width = packs_.units * kUnit;
    auto* rows = reinterpret_cast<float*>(shared());
    __syncthreads();
    for_each_held([&](int k, int) {
      if (own_unit(k) >= packs_.units) return;
      const int first = packs_.column(own_unit(k), 0), second = packs_.column(own_unit(k), 4);
      write_floats(shared() + (lane_.group * width + first) / 4, (second - first) / 4,
                   totals_[sum][k]);
    });
    __syncthreads();
    float* partial = call_.partial<float>(blockIdx.x, sum);
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
      float total = 0;
#pragma unroll 4
      for (int group = 0; group < lane_.groups; ++group) total += rows[group * width + column];
      partial[column] = total;
    }
  }

  const BackwardCall& call_;
  const Access& packs_;
  const Plan& plan_;
  const SharedLayout& layout_;
  Lane lane_;
  int64_t first_row_, end_row_;
  uint4 *slots_, *gains_;
  Unit totals_[kKept][kUnits] = {};
};

template <class Access, bool kBiased>
__global__ void __launch_bounds__(kMostThreads, 1)
    differentiate_rows(const __grid_constant__ BackwardCall call,
                       const __grid_constant__ Access packs, const __grid_constant__ Plan plan) {
  prefetch_parameters(call);
  BackwardRows<Access, kBiased> rows(call, packs, plan);
  cuda::wait_for_previous_kernel();
  cuda::allow_next_kernel();
  rows.run();
}

}  // namespace ridgeline::row_norm
