"""First derivatives through the kernels: one rule, for eager mode and for compiled code."""

from typing import Any

import torch
from torch import Tensor

from ridgeline._activation import NONE, RELU
from ridgeline._norm import plain
from ridgeline._norm.options import Options, Running
from ridgeline._torch import library, needs_plain_backward, ops, raise_clearly

norm_tracking = ops.norm_tracking.default
norm_grad = ops.norm_grad.default

INPUT, WEIGHT, BIAS, RESIDUAL = 1, 2, 4, 8


def _save(
    ctx: Any,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    results: list[Tensor],
    options: Options,
) -> None:
    # The output is never saved, so callers may change it in place.
    ctx.options = options
    if len(results) == 3:
        ctx.strides = input.stride()
        ctx.save_for_backward(input, weight, bias, None, results[1], results[2])
    else:
        residual = None if options.activation == NONE else residual
        ctx.save_for_backward(input, weight, bias, residual, results[1], None)


def _restrided(input: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The mask follows the input's layout, which saved-tensor hooks are free to change."""
    if any(stride == 0 and size > 1 for stride, size in zip(strides, input.shape, strict=True)):
        return input.contiguous()
    return input.new_empty_strided(input.shape, strides).copy_(input)


def _open_gates(input: Tensor, statistics: Tensor, mask: Tensor, options: Options) -> Tensor:
    """The mask as ones and zeros."""
    with torch.no_grad(), torch._C._DisableFuncTorch():
        as_relu = options._replace(activation=RELU)
        operands = (torch.ones_like(input), input, None, None, None, statistics, mask)
        gates: Tensor = norm_grad(*operands, *as_relu, RESIDUAL)[0]
        return gates


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    input, weight, bias, residual, statistics, mask = ctx.saved_tensors
    options = ctx.options
    needs = ctx.needs_input_grad
    if mask is not None and input.stride() != ctx.strides:
        input = _restrided(input, ctx.strides)

    if needs_plain_backward(grad):
        gates = None if mask is None else _open_gates(input, statistics, mask, options)
        found = plain.gradients(grad, (input, weight, bias, residual), statistics, gates, options)
        return [found[i] if needs[i] else None for i in range(4)]

    gated = needs[3] and options.activation != NONE
    wanted = needs[0] * INPUT + needs[1] * WEIGHT + needs[2] * BIAS + gated * RESIDUAL
    try:
        found = norm_grad(grad, input, weight, bias, residual, statistics, mask, *options, wanted)
    except RuntimeError as error:
        raise_clearly(error)
    if needs[3] and not gated:
        found.append(grad)
    return [found.pop(0) if needs[i] else None for i in range(4)]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running: Running,
        options: Options,
    ) -> Tensor:
        results: list[Tensor] = norm_tracking(
            input, weight, bias, residual, *running, *options, True
        )
        _save(ctx, input, weight, bias, residual, results, options)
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
    input, weight, bias, residual, _, _, *options, save = inputs
    if not save:
        raise ValueError("norm: save must be true when a gradient is needed")
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    _save(ctx, input, weight, bias, residual, output, Options(*options))


def _backward_compiled(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    found = [None] * 4 if grads[0] is None else _backward(ctx, grads[0])
    return (*found, *[None] * (len(ctx.needs_input_grad) - 4))


torch.library.register_autograd(
    "ridgeline::norm", _backward_compiled, setup_context=_setup_compiled, lib=library
)
