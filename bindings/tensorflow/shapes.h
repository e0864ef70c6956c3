// Shape functions. They run when a graph is built; the core checks what is unknown until it runs.
#pragma once

#include <cstdint>
#include <string>

#include "format.h"
#include "framework.h"
#include "ridgeline/norm.h"

namespace ridgeline::tf_ops {

using tf::shape_inference::DimensionHandle;
using tf::shape_inference::InferenceContext;
using tf::shape_inference::ShapeHandle;

struct Shapes {
  ShapeHandle data, parameter, statistic;
};

// Refines `shape` with that of an input, which must be compatible with it.
inline absl::Status merge_input(InferenceContext* c, int index, const char* name,
                                ShapeHandle& shape) {
  const ShapeHandle expected = shape;
  if (c->Merge(expected, c->input(index), &shape).ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name, " must have the shape ",
                                                 c->DebugString(expected), ", got ",
                                                 c->DebugString(c->input(index))));
}

// `x` is the index of that input, which g follows, and then b if the op has it.
inline absl::Status infer_shapes(InferenceContext* c, NormKind kind, int x, bool has_bias,
                                 Shapes& shapes) {
  float eps = 0;
  TF_RETURN_IF_ERROR(c->GetAttr("eps", &eps));
  if (!(eps >= 0)) {
    return absl::InvalidArgumentError(absl::StrCat("eps must not be negative, got ", eps));
  }

  TF_RETURN_IF_ERROR(c->WithRankAtLeast(c->input(x), 2, &shapes.data));
  if (x > 0) TF_RETURN_IF_ERROR(merge_input(c, 0, "dy", shapes.data));
  DimensionHandle samples = c->UnknownDim();
  shapes.parameter = c->Vector(c->UnknownDim());
  if (InferenceContext::RankKnown(shapes.data)) {
    std::string data_format;
    TF_RETURN_IF_ERROR(c->GetAttr("data_format", &data_format));
    TF_RETURN_IF_ERROR(c->WithRankAtLeast(shapes.data, 2, &shapes.data));
    const Axes axes = axes_of(data_format, InferenceContext::Rank(shapes.data));
    samples = c->Dim(shapes.data, axes.sample);
    shapes.parameter = c->Vector(c->Dim(shapes.data, axes.channel));
  }
  TF_RETURN_IF_ERROR(merge_input(c, x + 1, "g", shapes.parameter));
  if (has_bias) TF_RETURN_IF_ERROR(merge_input(c, x + 2, "b", shapes.parameter));

  DimensionHandle groups = c->Dim(shapes.parameter, 0);
  if (kind == NormKind::group) {
    std::int64_t num_groups = 0;
    TF_RETURN_IF_ERROR(c->GetAttr("num_groups", &num_groups));
    const std::int64_t channels = InferenceContext::Value(groups);
    if (num_groups < 1 || (InferenceContext::ValueKnown(groups) && channels % num_groups != 0)) {
      return absl::InvalidArgumentError(
          absl::StrCat("num_groups must be a positive divisor of the input's ",
                       c->DebugString(groups), " channels, got ", num_groups));
    }
    groups = c->MakeDim(num_groups);
  }
  shapes.statistic = kind == NormKind::batch ? shapes.parameter : c->Matrix(samples, groups);
  return absl::OkStatus();
}

template <NormKind Kind>
absl::Status forward_shapes(InferenceContext* c) {
  Shapes shapes;
  TF_RETURN_IF_ERROR(infer_shapes(c, Kind, 0, true, shapes));
  c->set_output(0, shapes.data);
  c->set_output(1, shapes.statistic);
  c->set_output(2, shapes.statistic);
  return absl::OkStatus();
}

template <NormKind Kind>
absl::Status backward_shapes(InferenceContext* c) {
  Shapes shapes;
  TF_RETURN_IF_ERROR(infer_shapes(c, Kind, 1, backward_takes_bias(c->num_inputs()), shapes));
  TF_RETURN_IF_ERROR(merge_input(c, c->num_inputs() - 2, "m", shapes.statistic));
  TF_RETURN_IF_ERROR(merge_input(c, c->num_inputs() - 1, "v", shapes.statistic));
  c->set_output(0, shapes.data);
  c->set_output(1, shapes.parameter);
  c->set_output(2, shapes.parameter);
  return absl::OkStatus();
}

}  // namespace ridgeline::tf_ops
