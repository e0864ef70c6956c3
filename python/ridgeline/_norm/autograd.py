"""First derivatives through the kernels: one rule, for eager mode and for compiled code."""

from typing import Any

import torch
from torch import Tensor

from ridgeline._activation import NONE, RELU
from ridgeline._norm import plain
from ridgeline._norm.options import Operands, Options
from ridgeline._torch import library, needs_plain_backward, ops, raise_clearly

norm_tracking = ops.norm_tracking.default
norm_grad = ops.norm_grad.default

INPUT, WEIGHT, BIAS, RESIDUAL, INPUT_BIAS, SLOPE = 1, 2, 4, 8, 16, 32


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


def saved_tensors(ctx: Any) -> list[Any]:
    """The operands, the statistics and the mask."""
    saved = list(ctx.saved_tensors)
    if saved[-1] is not None and saved[0].stride() != ctx.strides:
        saved[0] = _restrided(saved[0], ctx.strides)
    return saved


def _open_gates(input: Tensor, statistics: Tensor, mask: Tensor, options: Options) -> Tensor:
    """The mask as ones and zeros."""
    with torch.no_grad(), torch._C._DisableFuncTorch():
        as_relu = options._replace(activation=RELU)
        operands = (torch.ones_like(input), input, *[None] * 5, statistics, mask)
        gates: Tensor = norm_grad(*operands, *as_relu, RESIDUAL)[0]
        return gates


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """The slope's gradient is by channel. Autograd sums it to the slope's shape, and casts it."""
    input, *others, statistics, mask = saved_tensors(ctx)
    options = ctx.options
    needs = ctx.needs_input_grad[:6]
    if needs_plain_backward(grad):
        gates = None if mask is None else _open_gates(input, statistics, mask, options)
        found = plain.gradients(grad, (input, *others), statistics, gates, options)
        return [each if need else None for each, need in zip(found, needs, strict=True)]

    passes_through = needs[3] and options.activation == NONE
    wanted = needs[0] * INPUT + needs[1] * WEIGHT + needs[2] * BIAS
    wanted += (needs[3] - passes_through) * RESIDUAL + needs[4] * INPUT_BIAS + needs[5] * SLOPE
    try:
        found = norm_grad(grad, input, *others, statistics, mask, *options, wanted)
    except RuntimeError as error:
        raise_clearly(error)
    if wanted == INPUT | WEIGHT | BIAS and not passes_through:
        return [*found, None, None, None]
    if passes_through:
        found.insert(sum(needs[:3]), grad)
    return [found.pop(0) if need else None for need in needs]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, running, options = arguments[:6], arguments[6], arguments[7]
        results: list[Tensor] = norm_tracking(*operands, *running, *options, True)
        save_for_backward(ctx, operands, results, options)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return (*_backward(ctx, grad), None, None)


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
    found = [None] * 6 if grads[0] is None else _backward(ctx, grads[0])
    return (*found, *[None] * (len(ctx.needs_input_grad) - 6))


torch.library.register_autograd(
    "ridgeline::norm", _backward_compiled, setup_context=_setup_compiled, lib=library
)
