// Instance norm and ReLU on the CPU. For the GPU, give the views a CUDA device and the context a
// stream.
#include <ridgeline/norm.h>

#include <cstdio>
#include <vector>

int main() {
  using namespace ridgeline;
  const std::vector<float> x{1, 2, 3, 4, 40, 30, 20, 10};
  std::vector<float> y(x.size());
  const Dims sizes{1, 2, 4};
  const Dims strides = contiguous_strides(sizes);

  const NormForwardArgs args{.input = {x.data(), DType::float32, sizes, strides},
                             .output = {y.data(), DType::float32, sizes, strides}};
  const NormOptions options{.kind = NormKind::instance, .activation = Activation::relu};
  std::vector<std::byte> workspace(norm_forward_workspace(args, options));
  norm_forward(args, options, {.workspace = workspace.data(), .workspace_bytes = workspace.size()});

  for (const float value : y) std::printf("%.2f ", value);
  std::printf("\n");
}
