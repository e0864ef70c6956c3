// Adds two vectors, and divides their sum by its root mean square.
#include <ridgeline/row_norm.h>

#include <cstdio>
#include <vector>

int main() {
  using namespace ridgeline;
  const std::vector<float> input{1, 2}, add{0, 5};
  std::vector<float> output(input.size());

  const RowNormForwardArgs args{.input = {input.data(), DType::float32, {2}, {1}},
                                .output = {output.data(), DType::float32, {2}, {1}},
                                .add = ConstTensorView{add.data(), DType::float32, {2}, {1}}};
  const RowNormOptions options{.kind = RowNormKind::rms};
  std::vector<std::byte> workspace(row_norm_forward_workspace(args, options));
  row_norm_forward(args, options,
                   {.workspace = workspace.data(), .workspace_bytes = workspace.size()});

  for (const float value : output) std::printf("%.2f ", value);
  std::printf("\n");
}
