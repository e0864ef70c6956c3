#include "cuda/support.h"

#include <gtest/gtest.h>

#include "buffer.h"
#include "ridgeline/norm.h"

namespace ridgeline::cuda {
namespace {

const std::string kRebuild =
    "build Ridgeline on this machine without CUDAARCHS, with `pip install --force-reinstall "
    "--no-deps --no-cache-dir`";

TEST(Support, NamesTheDriverThatIsNeeded) {
  EXPECT_EQ(driver_problem(0, 13000),
            "no NVIDIA driver was found, and this build needs one for CUDA 13: install release 580 "
            "or later");
  EXPECT_EQ(driver_problem(12040, 13000),
            "the NVIDIA driver goes only up to CUDA 12.4, and this build needs one for CUDA 13: "
            "install release 580 or later, or build Ridgeline from source with CUDA 12.8");
  EXPECT_EQ(driver_problem(12040, 12080), std::nullopt);
  EXPECT_EQ(driver_problem(13000, 12080), std::nullopt);
  EXPECT_EQ(driver_problem(13000, 13050), std::nullopt);
}

TEST(Support, TellsAnOldCardFromANarrowBuild) {
  EXPECT_EQ(card_problem({"Tesla V100", 70}, "sm_80"),
            "Tesla V100 (sm_70) is too old: it takes sm_75, as in a T4, or later");
  EXPECT_EQ(card_problem({"Tesla T4", 75}, "sm_90a"),
            "this build is for sm_90a, and has no code for Tesla T4 (sm_75): " + kRebuild);
}

TEST(Support, ADriverTooOldForThePtxGetsTheRemedy) {
  EXPECT_EQ(ptx_problem({"L4", 89}, 13000, 13050),
            "this build has only PTX for L4 (sm_89), from CUDA 13.5, and the NVIDIA driver goes "
            "only up to CUDA 13.0: update the driver, or " +
                kRebuild);
}

TEST(Support, SparseLayersNeedBothTheCardAndTheBuild) {
  EXPECT_EQ(sparse_problem({"Tesla T4", 75, 75}),
            "sparse layers need sm_80, as in an A100 or an RTX 30, or later, and this card is "
            "Tesla T4 (sm_75): use dense layers, or the CPU");
  EXPECT_EQ(
      sparse_problem({"L4", 89, 75}),
      "sparse layers need sm_80 or later, and this build runs its code for sm_75 on L4 (sm_89): " +
          kRebuild);
  EXPECT_EQ(sparse_problem({"A10", 86, 80}), std::nullopt);
}

TEST(Support, AnOpWithoutADriverSaysSo) {
#if RIDGELINE_HAS_CUDA
  int version = 0;
  cudaDriverGetVersion(&version);
  if (version != 0) GTEST_SKIP() << "needs a machine without a driver";
#endif
  Buffer<float> x({}, 4);
  TensorView view = x.view(DType::float32, {1, 1, 4}, {4, 4, 1});
  view.device.type = DeviceType::cuda;
  try {
    norm_forward_workspace({.input = view, .output = view}, {});
    FAIL() << "no error";
  } catch (const std::runtime_error& error) {
    const std::string cause = kBuilt ? "no NVIDIA driver was found" : "built without nvcc";
    EXPECT_NE(std::string(error.what()).find(cause), std::string::npos) << error.what();
  }
}

}  // namespace
}  // namespace ridgeline::cuda
