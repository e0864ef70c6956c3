// Prunes a matrix to 2:4, packs it, and applies it to one token.
#include <ridgeline/sparse.h>

#include <cstdio>
#include <vector>

int main() {
  using namespace ridgeline;
  const std::vector<float> dense{1, 2, 3, 4, 8, 1, -6, 1};
  const std::vector<float> x{1, 1, 1, 1};
  std::vector<float> pruned(dense.size());
  std::vector<float> y(2);
  std::vector<std::byte> packed(sparse_packed_bytes(2, 4, DType::float32));

  const TensorView pruned_view{pruned.data(), DType::float32, {2, 4}, {4, 1}};
  const SparseView weight{packed.data(), DType::float32, 2, 4};
  sparse_prune({dense.data(), DType::float32, {2, 4}, {4, 1}}, pruned_view, {});
  sparse_compress(pruned_view, weight, {});

  const SparseLinearArgs args{.input = {x.data(), DType::float32, {1, 4}, {4, 1}},
                              .weight = weight,
                              .output = {y.data(), DType::float32, {1, 2}, {2, 1}}};
  std::vector<std::byte> workspace(sparse_linear_workspace(args, {}));
  sparse_linear(args, {}, {.workspace = workspace.data(), .workspace_bytes = workspace.size()});

  for (const float value : y) std::printf("%.2f ", value);
  std::printf("\n");
}
