"""The public products: from their arguments to the ops'."""

from typing import Any

import torch
from torch import Tensor

from ridgeline._activation import GELU, NONE, activation_code
from ridgeline._sparse.autograd import multiply
from ridgeline._sparse.operands import check_operand, result_code, under_autocast
from ridgeline._sparse.ops import Options
from ridgeline._sparse.weight import SparseWeight
from ridgeline._torch import ops
from ridgeline._torch.errors import call_clearly
from ridgeline._torch.modes import needs_grad, needs_plain_ops

Scale = Tensor | float | None


def _split(function: str, name: str, scale: Scale) -> tuple[Tensor | None, float]:
    """A scale as a tensor and a number."""
    if scale is None or isinstance(scale, Tensor):
        return scale, 1.0
    if not isinstance(scale, (int, float)):
        raise TypeError(
            f"{function}: {name} must be a number or a tensor, got {type(scale).__name__}"
        )
    return None, float(scale)


def linear(
    x: Tensor,
    weight: SparseWeight,
    bias: Tensor | None = None,
    *,
    weight_scale: Scale = None,
    input_scale: Scale = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(x @ weight.T * weight_scale * input_scale + bias)`, in one kernel.

    `x` has any rank, and the weight's dtype. `weight_scale` is one value or one per output feature;
    `input_scale` is one value or one per token.
    """
    op = "sparse_linear"
    check_operand(op, "x", x, Tensor)
    check_operand(op, "weight", weight, SparseWeight)
    per_row, first = _split(op, "weight_scale", weight_scale)
    per_token, second = _split(op, "input_scale", input_scale)
    if per_token is not None:
        per_token = per_token.float().contiguous()
    x, default = under_autocast(x, weight.dtype)
    code = (
        result_code(op, default, "x's dtype") if out_dtype is None else result_code(op, out_dtype)
    )
    fused = activation_code(activation, last=GELU)
    options = Options(weight._form, first * second, fused, False, code, 0)
    return multiply((x, weight._packed, bias, per_row, per_token), options)


def _product_arguments(
    op: str, a: SparseWeight, b: Tensor, bias: Tensor | None, alpha: Scale, out_dtype: Any
) -> tuple[Any, ...]:
    check_operand(op, "a", a, SparseWeight)
    check_operand(op, "b", b, Tensor)
    if b.dim() != 2 or b.shape[0] != a._form[3]:
        raise ValueError(f"{op}: b must have the shape ({a._form[3]}, n), got {tuple(b.shape)}")
    per_row, scale = _split(op, "alpha", alpha)
    code = a._form[1] if out_dtype is None else result_code(op, out_dtype)
    return a._packed, b, bias, per_row, a._form, scale, code


def matmul(
    a: SparseWeight,
    b: Tensor,
    bias: Tensor | None = None,
    alpha: Scale = None,
    out_dtype: torch.dtype | None = None,
    transpose_result: bool = False,
    alg_id: int | None = None,
) -> Tensor:
    """`alpha * (a @ b) + bias`, or its transpose, as a contiguous tensor.

    `bias` has a value per row of `a`, and `alpha` has that or one for all. `b` is read in place if
    its first axis is the contiguous one. `alg_id` forces a kernel that `search` returned.
    """
    arguments = _product_arguments("sparse_matmul", a, b, bias, alpha, out_dtype)
    algorithm = 0 if alg_id is None else alg_id
    if not (needs_grad(arguments[1:4]) or needs_plain_ops() or torch.compiler.is_exporting()):
        return call_clearly(ops.sparse_matmul.default, *arguments, transpose_result, algorithm)
    packed, _, _, per_row, form, scale, code = arguments
    options = Options(form, scale, NONE, False, code, algorithm)
    transposed = multiply((b.T, packed, bias, per_row, None), options)
    return transposed if transpose_result else transposed.T.contiguous()


def search(
    a: SparseWeight,
    b: Tensor,
    bias: Tensor | None = None,
    alpha: Scale = None,
    out_dtype: torch.dtype | None = None,
    transpose_result: bool = False,
) -> int:
    """Times every kernel on this `matmul`, and returns the fastest one's `alg_id`.

    It waits for the device. An id holds for one release, dtype and kind of device.
    """
    arguments = _product_arguments("sparse_search", a, b, bias, alpha, out_dtype)
    return call_clearly(ops.sparse_search, *arguments, transpose_result)
