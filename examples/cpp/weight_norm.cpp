// Gives each row of a matrix the length that `g` asks for.
#include <ridgeline/weight_norm.h>

#include <cstdio>
#include <vector>

int main() {
  using namespace ridgeline;
  const std::vector<float> v{3, 4, 5, 12};
  const std::vector<float> g{1, 26};
  std::vector<float> weight(v.size());

  const std::vector<WeightNormForwardArgs> weights{
      {.v = {v.data(), DType::float32, {2, 2}, {2, 1}},
       .g = {g.data(), DType::float32, {2}, {1}},
       .axis = 0,
       .output = {weight.data(), DType::float32, {2, 2}, {2, 1}}}};
  std::vector<std::byte> workspace(weight_norm_forward_workspace(weights, {}));
  weight_norm_forward(weights, {},
                      {.workspace = workspace.data(), .workspace_bytes = workspace.size()});

  for (const float value : weight) std::printf("%.2f ", value);
  std::printf("\n");
}
