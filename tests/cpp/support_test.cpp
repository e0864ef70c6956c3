#include "cuda/support.h"

#include <gtest/gtest.h>

#include "buffer.h"
#include "ridgeline/norm.h"

namespace ridgeline::cuda {
namespace {

TEST(Support, NamesTheDriverThatIsNeeded) {
  EXPECT_EQ(driver_problem(0),
            "no NVIDIA driver was found: install release 580 or later, which has CUDA 13");
  EXPECT_EQ(driver_problem(12040),
            "the NVIDIA driver goes only up to CUDA 12.4: install release 580 or later, which has "
            "CUDA 13");
  EXPECT_EQ(driver_problem(13000), std::nullopt);
}

TEST(Support, TellsAnOldCardFromANarrowBuild) {
  EXPECT_EQ(card_problem("Tesla T4", 75, "sm_80"),
            "Tesla T4 (sm_75) is too old: it takes sm_80, as in an A100, or later");
  EXPECT_EQ(card_problem("L4", 89, "sm_90a"),
            "this build is for sm_90a, and has no code for L4 (sm_89): build it again without "
            "CUDAARCHS");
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
