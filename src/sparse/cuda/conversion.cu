#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "sparse/cuda/run.h"

namespace ridgeline::sparse {
namespace {

constexpr int kThreads = 256;

// A thread owns a quad, and neighbours own neighbouring quads of a row.
template <class Job>
__global__ void __launch_bounds__(kThreads) convert(const Job job, int64_t rows, int64_t quads) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < rows * quads) job(index / quads, index % quads);
}

template <class Find>
struct Report {
  Find find;
  unsigned long long* first;

  __device__ __forceinline__ void operator()(int64_t row, int64_t quad) const {
    const int64_t column = find(row, quad);
    if (column != kNoFault) atomicMin(first, fault_index(find.extent, row, column));
  }
};

template <class Job>
void launch(cuda::Launcher& launcher, const Job& job, int64_t rows, int64_t quads) {
  launcher.launch(convert<Job>, {ceil_div(rows * quads, kThreads), kThreads}, job, rows, quads);
}

}  // namespace

void convert_on_gpu(const Conversion& conversion, int64_t rows, int64_t quads, int device,
                    void* stream) {
  cuda::Launcher launcher(device, stream, false);
  std::visit([&](const auto& job) { launch(launcher, job, rows, quads); }, conversion);
}

int64_t first_fault_on_gpu(const Check& check, int device, const Context& context) {
  auto* first = static_cast<unsigned long long*>(context.workspace);
  cuda::Launcher launcher(device, context.stream, false);
  launcher.fill(first, 0xff, sizeof(*first));
  const auto look = [&]<class Find>(const Find& find) {
    launch(launcher, Report<Find>{find, first}, find.extent.rows, find.extent.quads());
  };
  std::visit(look, check);
  return std::min<unsigned long long>(launcher.fetch(first), kNoFault);
}

}  // namespace ridgeline::sparse
