"""Picks the route for one product, and differentiates it.

Forward is always the fused kernel. Backward decompresses the weight for a moment, and computes the
sums again where it needs them, so a frozen layer saves no activations.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ridgeline._activation import NONE, through_activation
from ridgeline._sparse import plain
from ridgeline._sparse.ops import CODES, LEAKY_SLOPE, Options
from ridgeline._torch import internals, library, ops
from ridgeline._torch.errors import check_stand_ins, raise_clearly
from ridgeline._torch.modes import needs_grad, needs_plain_ops

_linear_eager = ops.sparse_linear_eager.default

Operands = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]
"""Input, packed weight, bias, weight_scale and input_scale."""


def multiply(operands: Operands, options: Options) -> Tensor:
    if needs_plain_ops() and not internals.is_tracing():
        _check(operands, options)
        return plain.linear(*operands, options)
    if torch.compiler.is_compiling() or internals.is_tracing():
        return ops.sparse_linear(*operands, *options)
    try:
        if needs_grad(operands):
            return _eager_linear(*operands, options)
        return _linear_eager(*operands, *options)
    except RuntimeError as error:
        raise_clearly(error)


def _check(operands: Operands, options: Options) -> None:
    """The core validates two products that have no work in them: without rows, and tokens."""
    input, packed, bias, weight_scale, input_scale = operands
    version, code, _, columns = options.form
    no_rows = options._replace(form=(version, code, 0, columns))
    check_stand_ins(_linear_eager, (input, packed[:0], None, None, input_scale), (), no_rows)
    no_tokens = (input.new_empty(0, columns), packed, bias, weight_scale, None)
    check_stand_ins(_linear_eager, (), no_tokens, options)


def _save(ctx: Any, operands: Operands, options: Options) -> None:
    input, *others = operands
    recomputes = options.activation != NONE or any(ctx.needs_input_grad[3:5])
    ctx.options, ctx.input_dtype = options, input.dtype
    ctx.save_for_backward(input if recomputes else None, *others)


def _input_gradient(ctx: Any, dz: Tensor, operands: Operands) -> Tensor:
    """Rounding to eight bits counts as the identity."""
    _, packed, _, weight_scale, input_scale = operands
    options = ctx.options
    dense = ops.sparse_to_dense(packed, options.form)
    # A quantised weight's scale restores its old range. Any other could leave float16's.
    scaled = options.scale != 1 or weight_scale is not None or input_scale is not None
    narrow = dz.dtype == ctx.input_dtype and dz.element_size() > 1
    work = dz.dtype if narrow and (options.quantize or not scaled) else torch.float32
    if weight_scale is not None:
        dense = dense.float() * weight_scale.float().reshape(-1, 1)
    grad = dz.to(work) @ dense.to(work)
    if input_scale is not None:
        grad = grad * plain.per_token(input_scale, grad)
    return (grad if options.scale == 1 else grad * options.scale).to(ctx.input_dtype)


def _summed_to(terms: Tensor, operand: Tensor, axis: int) -> Tensor:
    """Sums the tokens (axis 0) or the features (axis 1), or both for a single value."""
    matrix = terms.reshape(math.prod(terms.shape[:-1]), terms.shape[-1])
    matrix = matrix.float() if matrix.element_size() == 1 else matrix
    sums = matrix.sum(None if operand.numel() == 1 else axis, dtype=torch.float32)
    return sums.reshape(operand.shape).to(operand.dtype)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    operands = input, packed, bias, weight_scale, input_scale = ctx.saved_tensors
    needs = ctx.needs_input_grad
    wide = ctx.options._replace(activation=NONE, out_dtype=CODES[torch.float32])
    dz = grad
    if ctx.options.activation != NONE:
        z = multiply(operands, wide)
        dz = through_activation(grad.float(), z, ctx.options.activation, LEAKY_SLOPE)
        dz = dz.to(grad.dtype) if grad.element_size() > 1 else dz

    found: list[Tensor | None] = [None] * len(needs)
    if needs[0]:
        found[0] = _input_gradient(ctx, dz, operands)
    if needs[2]:
        found[2] = _summed_to(dz, bias, 0)
    if needs[3]:
        rest = multiply((input, packed, None, None, input_scale), wide)
        found[3] = _summed_to(dz.float() * rest, weight_scale, 0)
    if needs[4]:
        rest = multiply((input, packed, None, weight_scale, None), wide)
        found[4] = _summed_to(dz.float() * rest, input_scale, 1)
    return tuple(found)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands: Any = arguments[:5]
        _save(ctx, operands, arguments[5])
        return _linear_eager(*operands, *arguments[5])

    backward = staticmethod(_backward)


# Function.apply spends microseconds in Python on torch.func, which has its own route here.
_eager_linear = super(torch.autograd.Function, _Linear).apply


def _setup_compiled(ctx: Any, inputs: Any, output: Tensor) -> None:
    _save(ctx, inputs[:5], Options(*inputs[5:]))


torch.library.register_autograd(
    "ridgeline::sparse_linear", _backward, setup_context=_setup_compiled, lib=library
)
