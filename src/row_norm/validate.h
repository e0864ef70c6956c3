#pragma once

#include "core/check.h"
#include "ridgeline/row_norm.h"

namespace ridgeline::row_norm {

/// The axes that a row spans.
struct AxisRange {
  int first, end;

  bool contains(int axis) const { return axis >= first && axis < end; }
};

AxisRange row_span(const Checker& check, const Dims& sizes, const RowNormOptions& options);
Dims statistics_sizes(const Dims& sizes, AxisRange span, RowNormKind kind);
DType sum_dtype(const RowNormForwardArgs& args);

AxisRange validate(const Checker& check, const RowNormForwardArgs& args,
                   const RowNormOptions& options);
AxisRange validate(const Checker& check, const RowNormBackwardArgs& args,
                   const RowNormOptions& options);

}  // namespace ridgeline::row_norm
