// Backward for any call, at the price of a second read: one kernel sums along each row, and the
// next walks down the columns.
#pragma once

#include "row_norm/cuda/access.cuh"

namespace ridgeline::row_norm {

/// A unit's normalised values, and the gradient before its activation.
template <class Access>
struct Terms {
  using A = typename Access::A;
  using Unit = typename Access::Unit;

  __device__ __forceinline__ Terms(const BackwardCall& call, const Parameters<Access>& parameters,
                                   int64_t row)
      : y(parameters.access.load(call.line(call.input, row), parameters.unit)),
        dz(parameters.access.load(call.line(call.grad_output, row), parameters.unit)) {
    const A inverse = *static_cast<const A*>(call.line(call.inverse_deviation, row).data);
    const A mean = call.centred ? *static_cast<const A*>(call.line(call.mean, row).data) : 0;
    const Affine<Unit> affine = parameters.modulated(row);
    Unit z;
    Unit::each([&](int i) {
      y[i] = (y[i] + parameters.input_bias[i] - mean) * inverse;
      z[i] = y[i] * affine.gain[i] + affine.offset[i];
    });
    through_activation(call, z, dz);
    // A value that a unit lacks has a gradient of zero, and so adds nothing to a sum.
    Unit::each([&](int i) { dy[i] = dz[i] * affine.gain[i]; });
  }

  Unit y, dz, dy;
};

template <class Access>
__global__ void __launch_bounds__(most_threads(sizeof(typename Access::A)), 1)
    sum_rows(const __grid_constant__ BackwardCall call, const __grid_constant__ Access access,
             cuda::Lanes lanes, typename Access::A* row_sums) {
  using A = typename Access::A;
  __shared__ A exchange[2 * kMostThreads];
  const Lane lane(lanes);
  const int64_t row = int64_t{blockIdx.x} * lane.groups + lane.group;
  cuda::wait_for_previous_kernel();

  A sums[2] = {};
#pragma unroll 1
  for (typename Access::Index unit = lane.index; row < call.rows && unit < access.units;
       unit += lane.count) {
    const Terms<Access> terms(call, {call, access, unit}, row);
    terms.y.each([&](int i) {
      sums[0] += terms.dy[i] * terms.y[i];
      sums[1] += terms.dy[i];
    });
  }
  cuda::sum_lanes(sums, lanes, exchange);
  if (row < call.rows && lane.index == 0) {
    row_sums[2 * row] = sums[0];
    row_sums[2 * row + 1] = sums[1];
  }
}

template <class Access>
__device__ __forceinline__ void differentiate_unit(const BackwardCall& call,
                                                   const Parameters<Access>& parameters,
                                                   int64_t row, const typename Access::A* row_sums,
                                                   typename Access::Unit (&totals)[kSums]) {
  using A = typename Access::A;
  using Unit = typename Access::Unit;
  const auto store = [&](const Matrix& matrix, const Unit& values) {
    if (matrix) parameters.access.store(call.line(matrix, row), parameters.unit, values);
  };
  Terms<Access> terms(call, parameters, row);
  const RowGradient<A> gradient(call,
                                *static_cast<const A*>(call.line(call.inverse_deviation, row).data),
                                row_sums[2 * row], row_sums[2 * row + 1]);
  Unit dx = call.grad_sum ? parameters.access.load(call.line(call.grad_sum, row), parameters.unit)
                          : Unit{};
  Unit::each([&](int i) { dx[i] += gradient(terms.dy[i], terms.y[i]); });
  store(call.grad_input, dx);
  store(call.grad_add, dx);

  if (call.modulated_by_row) {
    store(call.grad_shift, terms.dz);
    const Unit scale = parameters.scales(row);
    Unit grad_scale;
    Unit::each([&](int i) {
      grad_scale[i] =
          terms.dz[i] * (terms.y[i] * parameters.own.gain[i] + parameters.own.offset[i]);
      terms.dz[i] *= scale[i];
    });
    store(call.grad_scale, grad_scale);
  }
  Unit::each([&](int i) {
    totals[kDzY][i] += terms.dz[i] * terms.y[i];
    totals[kDz][i] += terms.dz[i];
    totals[kDx][i] += dx[i];
  });
}

/// A group of threads shares a unit of columns, and divides a chunk's rows.
template <class Access>
__global__ void __launch_bounds__(kColumnThreads,
                                  std::is_same_v<Access, Scattered<typename Access::A>> ? 1 : 2)
    differentiate_columns(const __grid_constant__ BackwardCall call,
                          const __grid_constant__ Access access, cuda::Lanes lanes,
                          const typename Access::A* row_sums) {
  using A = typename Access::A;
  using Unit = typename Access::Unit;
  __shared__ A exchange[kSums][Access::kCount * kColumnThreads];
  const Lane lane(lanes);
  const auto strips = static_cast<unsigned>(ceil_div(access.units, lane.groups));
  const unsigned part = blockIdx.x / strips, chunks = call.chunks;
  const auto unit =
      typename Access::Index{static_cast<int>(blockIdx.x % strips)} * lane.groups + lane.group;
  const int64_t segment = part / chunks, end_row = (segment + 1) * call.segment_rows;
  cuda::wait_for_previous_kernel();

  Unit totals[kSums] = {};
  if (unit < access.units) {
    const Parameters<Access> parameters(call, access, unit);
#pragma unroll 1
    for (int64_t row = segment * call.segment_rows + part % chunks * lane.count + lane.index;
         row < end_row; row += call.chunks * lane.count) {
      differentiate_unit(call, parameters, row, row_sums, totals);
    }
  }
#pragma unroll
  for (int sum = 0; sum < kSums; ++sum) {
    if (sum >= call.sums) break;
    cuda::sum_lanes(totals[sum].at, lanes, exchange[sum]);
    if (unit >= access.units || lane.index > 0) continue;
    Unit::each([&](int i) {
      if (access.has(unit, i)) call.partial<A>(part, sum)[access.column(unit, i)] = totals[sum][i];
    });
  }
}

}  // namespace ridgeline::row_norm
