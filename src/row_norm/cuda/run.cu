#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "row_norm/cuda/across.cuh"
#include "row_norm/cuda/backward.cuh"
#include "row_norm/cuda/forward.cuh"
#include "row_norm/cuda/split.cuh"
#include "row_norm/run.h"

namespace ridgeline::row_norm {
namespace {

/// The partial sums that a thread loads at once.
constexpr int kPartsAtOnce = 4;

/// Adds up the chunks' partial sums in a fixed order. A group of threads shares a column. It takes
/// `all` segments, for the parameters' gradients, or one, for those of its scale and shift.
template <class A>
__global__ void __launch_bounds__(kMostThreads)
    finish_gradients(const __grid_constant__ BackwardCall call, cuda::Lanes lanes, unsigned strips,
                     bool all) {
  __shared__ A exchange[kSums * kMostThreads];
  const Lane lane(lanes);
  const int64_t column = int64_t{blockIdx.x % strips} * lane.groups + lane.group;
  const unsigned segment = blockIdx.x / strips;
  const auto chunks = static_cast<unsigned>(call.chunks);
  const unsigned end = column < call.width ? (all ? call.segments : segment + 1) * chunks : 0;
  cuda::wait_for_previous_kernel();
  cuda::allow_next_kernel();

  A totals[kSums] = {};
#pragma unroll 1
  for (unsigned first = segment * chunks + lane.index; first < end;
       first += kPartsAtOnce * lane.count) {
    A terms[kPartsAtOnce][kSums];
#pragma unroll
    for (int k = 0; k < kPartsAtOnce; ++k) {
      const unsigned part = first + k * lane.count;
      for (int sum = 0; sum < kSums; ++sum) {
        terms[k][sum] = part < end && sum < call.sums ? call.partial<A>(part, sum)[column] : 0;
      }
    }
#pragma unroll
    for (int k = 0; k < kPartsAtOnce; ++k) {
      const unsigned part = min(first + k * lane.count, end - 1);
      const A factor =
          all && call.scale ? call.segment_factor<A>(part / chunks * call.segment_rows, column) : 1;
      for (int sum = 0; sum < kSums; ++sum)
        totals[sum] += terms[k][sum] * (sum == kDx ? 1 : factor);
    }
  }
  cuda::sum_lanes(totals, lanes, exchange);
  if (column >= call.width || lane.index > 0) return;
  if (all) {
    call.write_parameter_gradients(column, totals);
  } else {
    call.write_segment_gradients(segment * call.segment_rows, column, totals);
  }
}

template <bool kMixed, class Visit>
void with_packs_of(const Problem& call, const Visit& visit) {
  const auto units = static_cast<int>((call.across ? int64_t{call.inner} : call.width) / kUnit);
  if (call.short_dtype == DType::float16) return visit(Packs<Half, kMixed>{units});
  visit(Packs<BFloat16, kMixed>{units});
}

template <class Visit>
void with_packs(const Problem& call, const Plan& plan, const Visit& visit) {
  plan.mixed ? with_packs_of<true>(call, visit) : with_packs_of<false>(call, visit);
}

/// For the kernels that take any call.
template <class Visit>
void with_general_access(const Problem& call, const Plan& plan, const Visit& visit) {
  if (plan.packed) return with_packs_of<true>(call, visit);
  if (call.input.dtype == DType::float64) return visit(Scattered<double>(call.width));
  visit(Scattered<float>(call.width));
}

template <int kUnits, Form kForm, class Access>
void launch(cuda::Launcher& launcher, const ForwardCall& call, const Access& access,
            const Plan& plan) {
  launcher.launch_early<normalise_rows<Access, kUnits, kForm>>(plan.grid, call, access, plan);
}

void differentiate(const BackwardCall& call, const Plan& plan, void* row_sums,
                   cuda::Launcher& launcher) {
  if (plan.strategy == Strategy::split) {
    return with_general_access(call, plan, [&]<class Access>(const Access& access) {
      auto* sums = static_cast<typename Access::A*>(row_sums);
      launcher.launch_early<sum_rows<Access>>(plan.grid, call, access, plan.lanes, sums);
      launcher.launch(differentiate_columns<Access>, plan.column_grid, call, access,
                      plan.column_lanes, sums);
    });
  }
  with_packs(call, plan, [&]<class Access>(const Access& packs) {
    if (plan.strategy == Strategy::across) {
      launcher.launch_early<differentiate_across<Access>>(plan.grid, call, packs, plan);
    } else if (is_biased(call)) {
      launcher.launch_early<differentiate_rows<Access, true>>(plan.grid, call, packs, plan);
    } else {
      launcher.launch_early<differentiate_rows<Access, false>>(plan.grid, call, packs, plan);
    }
  });
}

}  // namespace

void run_on_gpu(const ForwardCall& call, const Plan& plan, int device, void* stream) {
  cuda::Launcher launcher(device, stream, cuda::gpu(device).chains_launches());
  if (!plan.packed && plan.units <= kHeldScattered && call.input.dtype != DType::float64) {
    return launch<kHeldScattered, Form::fused>(launcher, call, Scattered<float>(call.width), plan);
  }
  if (plan.strategy == Strategy::rows && (!plan.packed || plan.units > kHeld)) {
    return with_general_access(call, plan, [&]<class Access>(const Access& access) {
      launch<2, Form::batched>(launcher, call, access, plan);
    });
  }
  with_packs(call, plan, [&]<class Access>(const Access& packs) {
    if (plan.strategy == Strategy::across) {
      launcher.launch_early<normalise_across<Access>>(plan.grid, call, packs, plan);
    } else if (call.input_bias || call.scale || call.shift || call.activation != Activation::none) {
      plan.units == kHeld ? launch<kHeld, Form::fused>(launcher, call, packs, plan)
                          : launch<kHeld - 1, Form::fused>(launcher, call, packs, plan);
    } else if (plan.units > 1) {
      plan.units == kHeld ? launch<kHeld, Form::plain>(launcher, call, packs, plan)
                          : launch<kHeld - 1, Form::plain>(launcher, call, packs, plan);
    } else {
      launch<1, Form::plain>(launcher, call, packs, plan);
    }
  });
}

void run_on_gpu(const BackwardCall& call, const Plan& plan, void* row_sums, int device,
                void* stream) {
  cuda::Launcher launcher(device, stream, cuda::gpu(device).chains_launches());
  if (call.rows > 0) differentiate(call, plan, row_sums, launcher);
  const auto finish = [&](bool all, int64_t jobs, int64_t parts) {
    const cuda::Lanes lanes = finishing_lanes(call.width, ceil_div(parts, kPartsAtOnce));
    const auto strips = static_cast<unsigned>(ceil_div(call.width, kMostThreads >> lanes.bits));
    launcher.launch(
        call.input.dtype == DType::float64 ? finish_gradients<double> : finish_gradients<float>,
        {jobs * strips, kMostThreads}, call, lanes, strips, all);
  };
  if (call.wants_segment_gradients()) finish(false, call.segments, call.chunks);
  if (call.grad_weight || call.grad_bias || call.grad_input_bias)
    finish(true, 1, call.segments * call.chunks);
}

}  // namespace ridgeline::row_norm
