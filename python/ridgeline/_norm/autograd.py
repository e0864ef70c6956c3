"""First derivatives through the kernels: one rule, for eager mode and for compiled code."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ridgeline._activation import NONE, RELU
from ridgeline._norm import plain
from ridgeline._norm.options import Operands, Options
from ridgeline._torch import direct_call, library, needs_plain_backward, ops, raise_clearly

norm_tracking = direct_call("norm_tracking")

INPUT, WEIGHT, BIAS, RESIDUAL, INPUT_BIAS, SLOPE = 1, 2, 4, 8, 16, 32
_GRAD_ITSELF, _NOTHING = -2, -1
"""Places in `[*results, grad, None]`."""


def save_for_backward(
    ctx: Any, operands: Operands, results: list[Tensor], options: Options
) -> None:
    # The output is never saved, so callers may change it in place.
    input, weight, bias, residual, input_bias, slope = operands
    ctx.options = options
    mask = None
    if len(results) == 3:
        ctx.strides, mask = input.stride(), results[2]
    if mask is not None or options.activation == NONE:
        residual = None
    ctx.save_for_backward(input, weight, bias, residual, input_bias, slope, results[1], mask)


def _restrided(input: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The mask follows the input's layout, which saved-tensor hooks are free to change."""
    if any(stride == 0 and size > 1 for stride, size in zip(strides, input.shape, strict=True)):
        return input.contiguous()
    return input.new_empty_strided(input.shape, strides).copy_(input)


def saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """The operands, the statistics and the mask."""
    saved = ctx.saved_tensors
    if saved[-1] is not None and saved[0].stride() != ctx.strides:
        return (_restrided(saved[0], ctx.strides), *saved[1:])
    return saved


def _open_gates(input: Tensor, statistics: Tensor, mask: Tensor, options: Options) -> Tensor:
    """The mask as ones and zeros."""
    with torch.no_grad(), torch._C._DisableFuncTorch():
        as_relu = options._replace(activation=RELU)
        operands = (torch.ones_like(input), input, *[None] * 5, statistics, mask)
        gates: Tensor = ops.norm_grad(*operands, *as_relu, RESIDUAL)[0]
        return gates


def _request(needs: tuple[bool, ...], activation: int) -> tuple[int, Callable[[list[Any]], Any]]:
    """The bits to ask the op for, and what picks the gradients from `[*results, grad, None]`."""
    places = [_NOTHING] * len(needs)
    wanted = 0
    for operand in range(6):
        if needs[operand] and 1 << operand == RESIDUAL and activation == NONE:
            places[operand] = _GRAD_ITSELF
        elif needs[operand]:
            places[operand] = wanted.bit_count()
            wanted |= 1 << operand
    return wanted, operator.itemgetter(*places)


# What backward calls. The compiler can trace neither a cache nor a direct call.
_TRACED = _request, ops.norm_grad.default
_QUICK = functools.cache(_request), direct_call("norm_grad")


def _plain_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input, *others, statistics, mask = saved_tensors(ctx)
    gates = None if mask is None else _open_gates(input, statistics, mask, ctx.options)
    found = plain.gradients(grad, (input, *others), statistics, gates, ctx.options)
    return tuple(
        each if need else None for each, need in itertools.zip_longest(found, ctx.needs_input_grad)
    )


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, running, options = arguments[:6], arguments[6], arguments[7]
        results: list[Tensor] = norm_tracking(*operands, *running, *options, True)
        save_for_backward(ctx, operands, results, options)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The slope's gradient is by channel. Autograd sums it to its shape, and casts it."""
        if needs_plain_backward(grad):
            return _plain_backward(ctx, grad)
        request, norm_grad = _TRACED if is_compiling() else _QUICK
        options = ctx.options
        wanted, sort = request(ctx.needs_input_grad, options.activation)
        try:
            found = norm_grad(grad, *saved_tensors(ctx), *options, wanted)
        except RuntimeError as error:
            raise_clearly(error)
        return sort([*found, grad, None])


# Function.apply spends microseconds in Python on torch.func, which has its own route here.
eager_norm = super(torch.autograd.Function, _Norm).apply

# The eager ops run only under _Norm, or where no gradient is wanted.
for _name in ("norm_tracking", "norm_grad", "check_norm"):
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")


def _setup_compiled(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *options, save = inputs[8:]
    if not save:
        raise ValueError("norm: save must be true when a gradient is needed")
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    save_for_backward(ctx, inputs[:6], output, Options(*options))


def _backward_compiled(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    if grads[0] is None:
        return (None,) * len(ctx.needs_input_grad)
    return _Norm.backward(ctx, grads[0])


torch.library.register_autograd(
    "ridgeline::norm", _backward_compiled, setup_context=_setup_compiled, lib=library
)
