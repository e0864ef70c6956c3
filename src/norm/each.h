// Small steps around a pass, which do the same to every channel or place, on either device.
#pragma once

#include "cpu/parallel.h"
#include "cuda/runtime.h"

namespace ridgeline::norm {

/// cuda/each.cu instantiates it for each step.
template <class Step>
void for_each_index_on_gpu(const Step& step, int64_t count, int device, void* stream);

template <class Step>
void for_each_index(const Step& step, int64_t count, Device device, const Context& context) {
  constexpr int64_t kCost = 16;
  if (device.type == DeviceType::cpu) {
    cpu::for_each_task(context.threads, count, kCost, step);
  } else if constexpr (cuda::kBuilt) {
    for_each_index_on_gpu(step, count, device.index, context.stream);
  }
}

}  // namespace ridgeline::norm
