// Many weights in one launch. Their descriptions travel as the kernel's arguments, so the launch
// needs no copy and can be captured. A few threads own a slice, and keep it in registers between
// summing and scaling it.
#include <algorithm>

#include "core/length.h"
#include "cuda/launch.cuh"
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
#include "weight_norm/slices.h"

namespace ridgeline::weight_norm {
namespace {

using cuda::Reuse;

template <int kCapacity>
struct Batch {
  int count;
  unsigned first_block[kCapacity];
  Weight weights[kCapacity];
};

/// Over the threads whose indices differ only in `split`'s lane bits. All of them get the same
/// bits.
template <class A>
__device__ __forceinline__ A sum_over_lanes(A value, const SliceSplit& split) {
  __shared__ A of_thread[kThreads];
  const int least = 1 << split.first_lane_bit, beyond = least << split.lane_bits;
  for (int distance = least; distance < min(beyond, cuda::kWarp); distance *= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  if (beyond <= cuda::kWarp) return value;
  of_thread[threadIdx.x] = value;
  __syncthreads();
  const int step = max(least, cuda::kWarp);
  const A* first = of_thread + (threadIdx.x & ~(beyond - step));
  value = 0;
  for (int other = 0; other < beyond; other += step) value += first[other];
  return value;
}

template <class T, int V, bool kBackward>
__device__ __forceinline__ void normalise_slice(const Weight& weight, unsigned block, Wide<T> eps) {
  using A = Wide<T>;
  using Pack = cuda::Pack<T, V>;
  struct Unit {
    Pack v, grad;
  };

  const SliceSplit& split = weight.split;
  const int lanes = 1 << split.lane_bits;
  const int lane = threadIdx.x >> split.first_lane_bit & (lanes - 1);
  const int place = split.first_lane_bit == 0 ? threadIdx.x >> split.lane_bits
                                              : threadIdx.x & ((1 << split.first_lane_bit) - 1);
  const int slice = block * (kThreads >> split.lane_bits) + place;
  const int units = slice < split.slices ? split.units : 0;

  const auto run = static_cast<int>(split.run_units);
  const auto offset = [&](int unit) {
    const auto runs = static_cast<int>(unsigned(unit) / split.run_units);
    return ((runs * (split.slices - 1) + slice) * run + unit) * V;
  };
  const auto load = [&](int unit) {
    Unit loaded{Pack::template load<Reuse::again>(weight.v, offset(unit))};
    if (kBackward)
      loaded.grad = Pack::template load<Reuse::never>(weight.grad_output, offset(unit));
    return loaded;
  };

  // Leaving the loop spares registers that would spill. On Hopper it slows backward by a fifth.
  constexpr bool kLeavesEarly = !kBackward || cuda::kTarget >= 120;
  Unit held[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (lane + i * lanes < units) {
      held[i] = load(lane + i * lanes);
    } else if (kLeavesEarly) {
      break;
    }
  }
  const int known = min(slice, split.slices - 1);
  const A g = weight.g.get<A>(0, known);
  A norm = kBackward ? weight.norms.at<A>(0, known) : 0;

  A sum = 0;
  const auto add = [&](const Unit& unit) {
    A products = 0;
#pragma unroll
    for (int i = 0; i < V; ++i) products += unit.v[i] * (kBackward ? unit.grad[i] : unit.v[i]);
    sum += products;
  };
#pragma unroll(V == 1 ? 4 : 1)
  for (int unit = lane + kHeld * lanes; unit < units; unit += lanes) add(load(unit));
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    add(held[i]);
    if (!kBackward) held[i].v.keep_packed();
  }
  sum = sum_over_lanes(sum, split);
  if (slice >= split.slices) return;

  if (!kBackward) norm = sqrt(sum);
  const A inverse = inverse_length(norm, eps);
  if (lane == 0)
    (kBackward ? weight.grad_g : weight.norms).set(0, slice, kBackward ? sum * inverse : norm);
  if (weight.result == nullptr) return;

  const A scale = g * inverse;
  const A gain = kBackward ? length_gain(g * sum, norm, inverse) : 0;
  const auto store = [&](const Unit& unit, int index) {
    A values[V];
#pragma unroll
    for (int i = 0; i < V; ++i) {
      values[i] = kBackward ? unit.grad[i] * scale + unit.v[i] * gain : unit.v[i] * scale;
    }
    Pack::store(weight.result, offset(index), values);
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (lane + i * lanes < units) store(held[i], lane + i * lanes);
  }
#pragma unroll(V == 1 ? 4 : 1)
  for (int unit = lane + kHeld * lanes; unit < units; unit += lanes) store(load(unit), unit);
}

/// Per multiprocessor: as many as do not spill. Backward keeps 16-bit packs widened, and
/// Blackwell's code takes more registers.
template <class T, bool kBackward>
constexpr int kBlocks = cuda::kTarget >= 100 ? (kBackward ? 2 : 3)
                        : kBackward          ? (sizeof(T) == 4 ? 3 : 2)
                                             : 4;

template <class T, bool kBackward, int kCapacity>
__global__ void __launch_bounds__(kThreads, kBlocks<T, kBackward>)
    normalise_slices(const __grid_constant__ Batch<kCapacity> batch, Wide<T> eps) {
  int index = 0;
  for (int step = kCapacity / 2; step > 0; step /= 2) {
    if (index + step < batch.count && batch.first_block[index + step] <= blockIdx.x) index += step;
  }
  const Weight& weight = batch.weights[index];
  const unsigned block = blockIdx.x - batch.first_block[index];
  if (weight.split.vectors) {
    normalise_slice<T, cuda::kFullPack<T>, kBackward>(weight, block, eps);
  } else {
    normalise_slice<T, 1, kBackward>(weight, block, eps);
  }
}

/// Launches as many of `weights` as fit, and returns the rest.
template <class T, int kCapacity>
std::span<const Weight> launch_some(std::span<const Weight> weights, double eps,
                                    cuda::Launcher& launcher) {
  static_assert(sizeof(Batch<kCapacity>) < 32000, "the limit for a kernel's arguments");
  Batch<kCapacity> batch{};
  int64_t blocks = 0;
  for (const Weight& weight : weights.first(std::min<std::size_t>(weights.size(), kCapacity))) {
    if (blocks + weight.split.blocks() > INT_MAX) break;
    batch.first_block[batch.count] = blocks;
    batch.weights[batch.count++] = weight;
    blocks += weight.split.blocks();
  }
  const bool backward = weights.front().grad_output != nullptr;
  launcher.launch(
      backward ? normalise_slices<T, true, kCapacity> : normalise_slices<T, false, kCapacity>,
      {blocks, kThreads}, batch, static_cast<Wide<T>>(eps));
  return weights.subspan(batch.count);
}

}  // namespace

void run_on_gpu(std::span<const Weight> weights, DType dtype, double eps, int device,
                void* stream) {
  cuda::Launcher launcher(device, stream, false);
  with_floating(dtype, [&]<class T>(T) {
    // A lone weight spares its launch the long arguments, and its blocks the search.
    while (weights.size() > 1) weights = launch_some<T, 128>(weights, eps, launcher);
    if (!weights.empty()) launch_some<T, 1>(weights, eps, launcher);
  });
}

}  // namespace ridgeline::weight_norm
