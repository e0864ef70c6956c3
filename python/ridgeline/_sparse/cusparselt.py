"""PyTorch's cuSPARSELt calls, whose compressed matrix is one tensor of the input's dtype."""

from operator import index

import torch
from torch import Tensor

from ridgeline._sparse import product
from ridgeline._sparse.operands import check_operand
from ridgeline._sparse.ops import PACKING_VERSION, check_weight_dtype, form_of, packed_bytes
from ridgeline._sparse.weight import SparseWeight, compress


def _width(dtype: torch.dtype, rows: int, columns: int) -> int:
    """Room for the packed bytes, plus a few elements that tell k and the packing apart.

    A wrong k or an old packing then shows in the shape, with no wait for the device. The addition
    stays under what one more block of columns takes, so no two k have one width.
    """
    needed = -(-packed_bytes(dtype, rows, columns) // (max(rows, 1) * dtype.itemsize))
    block = 128 if dtype.itemsize == 1 else 64
    return needed + -columns % block // 4 + PACKING_VERSION


def _cslt_compress(input: Tensor) -> Tensor:
    """An opaque tensor, which only this release can read."""
    weight = compress(input)
    rows, columns = weight.shape
    compressed = input.new_zeros(rows, _width(weight.dtype, rows, columns))
    compressed.view(-1).view(torch.uint8)[: weight.nbytes] = weight._packed
    return compressed


def _opened(function: str, compressed: Tensor, dense: Tensor) -> SparseWeight:
    check_operand(function, "compressed_A", compressed, Tensor)
    check_operand(function, "dense_B", dense, Tensor)
    check_weight_dtype(function, "compressed_A", compressed.dtype)
    if compressed.dim() == dense.dim() == 2 and dense.shape[0] % 4 == 0:
        # Compiled code is specialised to the weight's shape.
        described = compressed.dtype, index(compressed.shape[0]), index(dense.shape[0])
        if compressed.shape[1] == _width(*described):
            packed = compressed.reshape(-1).view(torch.uint8)[: packed_bytes(*described)]
            return SparseWeight(packed, form_of(*described))
    raise ValueError(
        f"{function}: compressed_A must come from this release's _cslt_compress, of a matrix with"
        f" as many columns as dense_B has rows, got the shapes {tuple(compressed.shape)} and"
        f" {tuple(dense.shape)}"
    )


def _cslt_sparse_mm(
    compressed_A: Tensor,
    dense_B: Tensor,
    bias: Tensor | None = None,
    alpha: product.Scale = None,
    out_dtype: torch.dtype | None = None,
    transpose_result: bool = False,
    alg_id: int = 0,
    split_k: int = 1,
    split_k_mode: int = -1,
) -> Tensor:
    """`ridgeline.sparse.matmul`. `alg_id=0` is the automatic choice.

    The last two only tune cuSPARSELt. Here the algorithm decides how columns are split.
    """
    check_operand("_cslt_sparse_mm", "split_k", split_k, int)
    check_operand("_cslt_sparse_mm", "split_k_mode", split_k_mode, int)
    a = _opened("_cslt_sparse_mm", compressed_A, dense_B)
    return product.matmul(a, dense_B, bias, alpha, out_dtype, transpose_result, alg_id)


def _cslt_sparse_mm_search(
    compressed_A: Tensor,
    dense_B: Tensor,
    bias: Tensor | None = None,
    alpha: product.Scale = None,
    out_dtype: torch.dtype | None = None,
    transpose_result: bool = False,
) -> int:
    """`ridgeline.sparse.search`."""
    a = _opened("_cslt_sparse_mm_search", compressed_A, dense_B)
    return product.search(a, dense_B, bias, alpha, out_dtype, transpose_result)
