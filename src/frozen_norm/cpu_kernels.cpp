// Both passes, a stretch of elements at a time. Compiled once for each instruction set.
#include "cpu/activation.h"
#include "cpu/lines.h"
#include "cpu/parallel.h"
#include "frozen_norm/call.h"

namespace ridgeline::frozen {
namespace RIDGELINE_ISA {
namespace {

using namespace cpu::RIDGELINE_ISA;

constexpr int64_t kStretch = 1024;

template <class A>
class Stretch {
 public:
  explicit Stretch(const Call& call) : call_(call) {}

  void run(int64_t first) {
    first_ = first;
    size_ = std::min(kStretch, call_.size - first);
    spread(static_cast<const A*>(call_.coefficients), gain_.data());
    const Vector<A> slope = static_cast<A>(call_.negative_slope);
    if (call_.activation == Activation::relu) return run_with(Relu<Vector<A>>{});
    run_with(LeakyRelu<Vector<A>>{call_.activation == Activation::none ? 1 : slope});
  }

 private:
  template <class Gate>
  void run_with(const Gate& gate) {
    call_.backward ? differentiate(gate) : apply(gate);
  }

  Table part_of(const Table& tensor) const {
    return {static_cast<std::byte*>(tensor.data) + first_ * element_bytes(tensor.dtype),
            tensor.dtype};
  }

  /// Gives each element its channel's value.
  void spread(const A* by_channel, A* to) const {
    for (int64_t i = 0, count = 0; i < size_; i += count) {
      const int64_t channel = (first_ + i) / call_.inner % call_.channels;
      if (call_.inner == 1) {
        count = std::min(size_ - i, call_.channels - channel);
        std::copy_n(by_channel + channel, count, to + i);
      } else {
        count = std::min(size_ - i, call_.inner - (first_ + i) % call_.inner);
        std::fill_n(to + i, count, by_channel[channel]);
      }
    }
  }

  /// A vector of doubles may have only half of a byte's gates.
  static constexpr int kStep = std::max(kLanes<A>, kQuad);

  template <class Gate>
  void apply(const Gate& gate) {
    A *z = values_.data(), *other = other_.data();
    read_line(part_of(call_.input), size_, z);
    spread(static_cast<const A*>(call_.coefficients) + call_.channels, other);
    for (int64_t i = 0; i < size_; i += kLanes<A>) {
      store(z + i, multiply_add(load(z + i), load(&gain_[i]), load(other + i)));
    }
    if (call_.residual) read_line(part_of(call_.residual), size_, other);
    for (int64_t start = 0; start < size_; start += kStep) {
      unsigned gates = 0;
      for (int64_t i = start; i < start + kStep; i += kLanes<A>) {
        const Vector<A> sum = call_.residual ? load(z + i) + load(other + i) : load(z + i);
        gates |= open_bits(sum.raw) << (i - start);
        store(z + i, gate.value(sum));
      }
      for (int i = 0; call_.mask != nullptr && i < kStep && start + i < size_; i += kQuad) {
        call_.mask[(first_ + start + i) / kQuad] = gates >> i & 15U;
      }
    }
    write_line(z, size_, part_of(call_.output));
  }

  template <class Gate>
  void differentiate(const Gate& gate) {
    A *dz = values_.data(), *dx = other_.data();
    read_line(part_of(call_.output), size_, dz);
    for (int64_t start = 0; start < size_; start += kStep) {
      unsigned gates = 0;
      for (int i = 0; call_.mask != nullptr && i < kStep && start + i < size_; i += kQuad) {
        gates |= unsigned{call_.mask[(first_ + start + i) / kQuad]} << i;
      }
      for (int64_t i = start; i < start + kStep; i += kLanes<A>) {
        const Vector<A> grad = gate.chain(Vector<A>::from_bits(gates >> (i - start)), load(dz + i));
        store(dz + i, grad);
        store(dx + i, grad * load(&gain_[i]));
      }
    }
    if (call_.residual) write_line(dz, size_, part_of(call_.residual));
    if (call_.input) write_line(dx, size_, part_of(call_.input));
  }

  const Call& call_;
  Array<A> values_{kStretch}, other_{kStretch}, gain_{kStretch};
  int64_t first_ = 0, size_ = 0;
};

template <class A>
void run_pass(const Call& call, ThreadPool* threads) {
  for (int64_t channel = 0; !call.backward && channel < call.channels; ++channel) {
    call.write_coefficients<A>(channel);
  }
  cpu::for_each_range(threads, ceil_div(call.size, kStretch), kStretch,
                      [&](int64_t i, int64_t end) {
                        for (Stretch<A> stretch(call); i < end; ++i) stretch.run(i * kStretch);
                      });
}

}  // namespace
}  // namespace RIDGELINE_ISA

template <cpu::Isa kTarget>
void run_on_cpu(const Call& call, ThreadPool* threads) {
  if (call.output.dtype == DType::float64) return RIDGELINE_ISA::run_pass<double>(call, threads);
  RIDGELINE_ISA::run_pass<float>(call, threads);
}

template void run_on_cpu<cpu::RIDGELINE_ISA::kIsa>(const Call&, ThreadPool*);

}  // namespace ridgeline::frozen
