// A thread takes a few quads, a block's width apart. Four values are 16 bytes of float32, so every
// mix of dtypes is coalesced.
#include "cuda/launch.cuh"
#include "cuda/pack.cuh"
#include "cuda/runtime.h"
#include "frozen_norm/call.h"

namespace ridgeline::frozen {
namespace {

constexpr int kBlockThreads = 256, kQuadsPerThread = 4;

template <class A>
struct Quad {
  A at[kQuad];
};

/// Aligned quads, each in one access.
struct WholeQuads {
  using A = float;
  using Raw = uint4;

  static __device__ __forceinline__ Raw fetch(const Call&, const Table& tensor, int64_t quad) {
    if (tensor.dtype == DType::float32)
      return __ldcs(static_cast<const uint4*>(tensor.data) + quad);
    const uint2 words = __ldcs(static_cast<const uint2*>(tensor.data) + quad);
    return {words.x, words.y};
  }

  static __device__ __forceinline__ Quad<A> widen(Raw raw, DType dtype) {
    const auto first_four = [](auto pack) { return Quad<A>{pack[0], pack[1], pack[2], pack[3]}; };
    if (dtype == DType::float32) return std::bit_cast<Quad<A>>(raw);
    if (dtype == DType::bfloat16) return first_four(cuda::Pack<BFloat16, 8>{raw});
    return first_four(cuda::Pack<Half, 8>{raw});
  }

  static __device__ __forceinline__ void store(const Call&, const Table& tensor, int64_t quad,
                                               Quad<A> x) {
    if (tensor.dtype == DType::float32) {
      return __stcs(static_cast<uint4*>(tensor.data) + quad, std::bit_cast<uint4>(x));
    }
    const float values[8] = {x.at[0], x.at[1], x.at[2], x.at[3]};
    const uint4 words = tensor.dtype == DType::bfloat16 ? cuda::Pack<BFloat16, 8>::of(values).words
                                                        : cuda::Pack<Half, 8>::of(values).words;
    __stcs(static_cast<uint2*>(tensor.data) + quad, uint2{words.x, words.y});
  }

  static __device__ __forceinline__ Quad<A> by_channel(const Call& call, const A* table,
                                                       int64_t quad) {
    if (call.inner == 1) {
      return std::bit_cast<Quad<A>>(
          __ldg(reinterpret_cast<const uint4*>(table + quad * kQuad % call.channels)));
    }
    const A value = __ldg(table + quad * kQuad / call.inner % call.channels);
    return {value, value, value, value};
  }
};

/// Any others, an element at a time.
template <class Wide>
struct LooseQuads {
  using A = Wide;
  using Raw = Quad<A>;

  static __device__ __forceinline__ Raw fetch(const Call& call, const Table& tensor, int64_t quad) {
    Raw raw;
    for (int i = 0; i < kQuad; ++i)
      raw.at[i] = tensor.get<A>(0, min(quad * kQuad + i, call.size - 1));
    return raw;
  }

  static __device__ __forceinline__ Quad<A> widen(Raw raw, DType) { return raw; }

  static __device__ __forceinline__ void store(const Call& call, const Table& tensor, int64_t quad,
                                               Quad<A> x) {
    for (int i = 0; i < kQuad; ++i) {
      if (quad * kQuad + i < call.size) tensor.set(0, quad * kQuad + i, x.at[i]);
    }
  }

  static __device__ __forceinline__ Quad<A> by_channel(const Call& call, const A* table,
                                                       int64_t quad) {
    Quad<A> values;
    for (int i = 0; i < kQuad; ++i)
      values.at[i] = table[(quad * kQuad + i) / call.inner % call.channels];
    return values;
  }
};

template <class Visit>
__device__ __forceinline__ void for_each_quad(const Call& call, const Visit& visit) {
  const int64_t first = int64_t{blockIdx.x} * kBlockThreads * kQuadsPerThread + threadIdx.x;
#pragma unroll
  for (int k = 0; k < kQuadsPerThread; ++k) {
    const int64_t quad = first + k * kBlockThreads;
    if (quad * kQuad < call.size) visit(k, quad);
  }
}

template <class A>
__global__ void find_coefficients(const __grid_constant__ Call call) {
  cuda::wait_for_previous_kernel();
  cuda::allow_next_kernel();
  const int64_t channel = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (channel < call.channels) call.write_coefficients<A>(channel);
}

template <class Quads>
__global__ void __launch_bounds__(kBlockThreads) apply(const __grid_constant__ Call call) {
  using A = typename Quads::A;
  typename Quads::Raw inputs[kQuadsPerThread], residuals[kQuadsPerThread];
  cuda::wait_for_previous_kernel();
  for_each_quad(call, [&](int k, int64_t quad) {
    inputs[k] = Quads::fetch(call, call.input, quad);
    if (call.residual) residuals[k] = Quads::fetch(call, call.residual, quad);
  });
  const auto* gains = static_cast<const A*>(call.coefficients);
  for_each_quad(call, [&](int k, int64_t quad) {
    const Quad<A> gain = Quads::by_channel(call, gains, quad);
    const Quad<A> offset = Quads::by_channel(call, gains + call.channels, quad);
    const Quad<A> residual =
        call.residual ? Quads::widen(residuals[k], call.residual.dtype) : Quad<A>{};
    Quad<A> z = Quads::widen(inputs[k], call.input.dtype);
    unsigned gates = 0;
    for (int i = 0; i < kQuad; ++i) {
      z.at[i] = z.at[i] * gain.at[i] + offset.at[i] + residual.at[i];
      const bool open = call.activation == Activation::none || is_open(z.at[i]);
      gates |= unsigned{open} << i;
      if (!open) z.at[i] = call.closed(z.at[i]);
    }
    Quads::store(call, call.output, quad, z);
    if (call.mask != nullptr) call.mask[quad] = gates;
  });
}

template <class Quads>
__global__ void __launch_bounds__(kBlockThreads) differentiate(const __grid_constant__ Call call) {
  using A = typename Quads::A;
  typename Quads::Raw grads[kQuadsPerThread];
  unsigned gates[kQuadsPerThread];
  cuda::wait_for_previous_kernel();
  for_each_quad(call, [&](int k, int64_t quad) {
    grads[k] = Quads::fetch(call, call.output, quad);
    gates[k] = call.activation == Activation::none ? ~0U : call.mask[quad];
  });
  for_each_quad(call, [&](int k, int64_t quad) {
    Quad<A> grad = Quads::widen(grads[k], call.output.dtype);
    for (int i = 0; i < kQuad; ++i) {
      if ((gates[k] >> i & 1U) == 0) grad.at[i] = call.closed(grad.at[i]);
    }
    if (call.residual) Quads::store(call, call.residual, quad, grad);
    const Quad<A> gain = Quads::by_channel(call, static_cast<const A*>(call.coefficients), quad);
    for (int i = 0; i < kQuad; ++i) grad.at[i] *= gain.at[i];
    if (call.input) Quads::store(call, call.input, quad, grad);
  });
}

template <class Quads>
void launch_pass(const Call& call, cuda::Launcher& launcher) {
  const cuda::Grid grid{ceil_div(call.size, kBlockThreads * kQuadsPerThread * kQuad),
                        kBlockThreads};
  if (call.backward) return launcher.launch_early<differentiate<Quads>>(grid, call);
  launcher.launch_early<find_coefficients<typename Quads::A>>(
      {ceil_div(call.channels, kBlockThreads), kBlockThreads}, call);
  launcher.launch(apply<Quads>, grid, call);
}

}  // namespace

void run_on_gpu(const Call& call, int device, void* stream) {
  cuda::Launcher launcher(device, stream, cuda::gpu(device).chains_launches());
  if (call.quads) return launch_pass<WholeQuads>(call, launcher);
  if (call.output.dtype == DType::float64) return launch_pass<LooseQuads<double>>(call, launcher);
  launch_pass<LooseQuads<float>>(call, launcher);
}

}  // namespace ridgeline::frozen
