// The graph ops. Saved graphs refer to their names, inputs and attributes, so those cannot change.
// The binding is one translation unit because parsing TensorFlow's headers is most of its build.
#include <cstdint>

#include "framework.h"
#include "kernel.h"
#include "shapes.h"

namespace ridgeline::tf_ops {
namespace {

constexpr const char* kDtype = "T: {half, bfloat16, float}";
constexpr const char* kDataFormat = "data_format: {'CHWN', 'NHWC', 'NCHW'} = 'CHWN'";

// Saved graphs call BatchnormBackward without b, which an activation's gradient needs. So batch
// norm has a second pair of ops for activations.
enum class Activates : std::uint8_t { no, yes };

template <NormKind Kind, Pass Direction>
bool register_op(const char* name, Activates activates = Activates::yes) {
  tf::register_op::OpDefBuilderWrapper op(name);
  if (Direction == Pass::forward) {
    op.Input("x: T").Input("g: float").Input("b: float");
    op.Output("y: T").Output("m: float").Output("v: float");
    op.SetShapeFn(forward_shapes<Kind>);
  } else {
    op.Input("dy: T").Input("x: T").Input("g: float");
    if (activates == Activates::yes) op.Input("b: float");
    op.Input("m: float").Input("v: float");
    op.Output("dx: T").Output("dg: float").Output("db: float");
    op.SetShapeFn(backward_shapes<Kind>);
  }
  op.Attr(kDtype).Attr("eps: float");
  if (Kind == NormKind::group) op.Attr("num_groups: int");
  op.Attr(kDataFormat);
  if (activates == Activates::yes) {
    op.Attr("activation: string = 'none'").Attr("negative_slope: float = 0.01");
  }
  op();

  for (const char* device : {tf::DEVICE_CPU, tf::DEVICE_GPU}) {
    const tf::kernel_factory::OpKernelRegistrar kernel(
        tf::KernelDefBuilder(name).Device(device).Build(), "NormKernel",
        [](tf::OpKernelConstruction* construction) -> tf::OpKernel* {
          return new NormKernel<Kind, Direction>(construction);
        });
  }
  return true;
}

[[maybe_unused]] const bool kRegistered =
    register_op<NormKind::batch, Pass::forward>("BatchnormForward", Activates::no) &&
    register_op<NormKind::batch, Pass::backward>("BatchnormBackward", Activates::no) &&
    register_op<NormKind::batch, Pass::forward>("ActivatedBatchnormForward") &&
    register_op<NormKind::batch, Pass::backward>("ActivatedBatchnormBackward") &&
    register_op<NormKind::instance, Pass::forward>("InstancenormForward") &&
    register_op<NormKind::instance, Pass::backward>("InstancenormBackward") &&
    register_op<NormKind::group, Pass::forward>("GroupnormForward") &&
    register_op<NormKind::group, Pass::backward>("GroupnormBackward");

}  // namespace
}  // namespace ridgeline::tf_ops
