#pragma once

#include "core/check.h"
#include "ridgeline/sparse.h"
#include "sparse/product.h"

namespace ridgeline::sparse {

/// A linear layer or a matrix product, in one form.
struct Problem {
  ConstSparseView weight;
  /// The last axis is the columns.
  ConstTensorView input;
  /// The input's stride between tokens, if one number describes it.
  std::optional<int64_t> token_stride;
  Epilogue epilogue;
};

void check_dtype(const Checker& check, const char* name, DType dtype);
void check_matrix(const Checker& check, const char* name, int64_t rows, int64_t columns,
                  DType dtype);
void check_sparse(const Checker& check, const char* name, const ConstSparseView& view);

Problem validate(const Checker& check, const SparseLinearArgs& args, const SparseOptions& options);
Problem validate(const Checker& check, const SparseMatmulArgs& args, const SparseOptions& options);

}  // namespace ridgeline::sparse
