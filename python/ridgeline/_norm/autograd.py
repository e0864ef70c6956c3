"""First derivatives through the kernels: one rule, for eager mode and for compiled code.

bindings/torch/eager/norm_call.cpp follows it for plain tensors.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from ridgeline._activation import NONE, RELU
from ridgeline._norm import plain
from ridgeline._norm.options import (
    OPERANDS,
    Operands,
    Options,
    gradient_bits,
    split_operands,
    split_options,
)
from ridgeline._torch import internals, library, native, ops
from ridgeline._torch.errors import call_clearly
from ridgeline._torch.modes import needs_plain_backward

Gradients = tuple[Tensor | None, ...]


def save_for_backward(
    ctx: Any, operands: Operands, results: list[Tensor], options: Options, mask: Tensor | None
) -> None:
    # The output is never saved, so callers may change it in place.
    _, statistics, gates, *_ = *results, None
    ctx.options = options
    if gates is not None:
        ctx.strides = operands.input.stride()
    if gates is not None or options.activation == NONE:
        operands = operands._replace(residual=None)
    ctx.save_for_backward(*operands, statistics, gates, mask)


def unpack(ctx: Any, saved: Any) -> tuple[Operands, Tensor, Tensor | None, Tensor | None]:
    """The operands, the statistics, the gates and the mask."""
    operands, (statistics, gates, mask, *_) = split_operands((*saved, None))  # C++ saves no mask
    input = operands.input
    # The gates follow the input's layout, which saved-tensor hooks are free to change.
    if gates is not None and input.stride() != ctx.strides:
        axes = zip(ctx.strides, input.shape, strict=True)
        if any(stride == 0 and size > 1 for stride, size in axes):
            input = input.contiguous()
        else:
            input = input.new_empty_strided(input.shape, ctx.strides).copy_(input)
    return operands._replace(input=input), statistics, gates, mask


def wanted_gradients(ctx: Any) -> list[str]:
    """Those to ask the kernel for. With no activation, the residual's is the output's."""
    activation = Options(*ctx.options).activation
    needed = [name for name, need in zip(OPERANDS, ctx.needs_input_grad, strict=False) if need]
    return [name for name in needed if name != "residual" or activation != NONE]


def in_order(ctx: Any, grad: Tensor, found: dict[str, Any]) -> Gradients:
    found = {"residual": grad} | found
    pairs = itertools.zip_longest(OPERANDS, ctx.needs_input_grad)
    return tuple(found[name] if need else None for name, need in pairs)


def _open_gates(input: Tensor, statistics: Tensor, gates: Tensor, options: Options) -> Tensor:
    """The gates as ones and zeros."""
    with torch.no_grad(), internals.without_transforms():
        scalars = (*options._replace(activation=RELU), gradient_bits(["residual"]))
        ones = torch.ones_like(input)
        return ops.norm_grad(ones, *Operands(input), statistics[:2], gates, *scalars)[0]


def gradients(ctx: Any, grad: Tensor, saved: Any) -> Gradients:
    """The slope's gradient is by channel. Autograd sums it to its shape, and casts it."""
    operands, statistics, gates, mask = unpack(ctx, saved)
    options = Options(*ctx.options)
    if needs_plain_backward(grad):
        opened = None if gates is None else _open_gates(operands.input, statistics, gates, options)
        found = plain.gradients(grad, operands, statistics, opened, options, mask)
        return in_order(ctx, grad, found._asdict())
    wanted = wanted_gradients(ctx)
    arguments = (grad, *operands, statistics, gates, *options, gradient_bits(wanted), mask)
    results = call_clearly(ops.norm_grad.default, *arguments)
    return in_order(ctx, grad, dict(zip(wanted, results, strict=True)))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, (running, options, mask) = split_operands(arguments)
        results: list[Tensor] = ops.norm_tracking.default(*operands, *running, *options, True, mask)
        save_for_backward(ctx, operands, results, options, mask)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return gradients(ctx, grad, ctx.saved_tensors)


eager_norm = internals.bare_apply(_Norm)

if native is not None:

    class _NativeNorm(_Norm):
        """Both passes are C functions. Compiled autograd traces the `backward` above."""

        forward = staticmethod(native.norm_forward)

    native.bind_autograd(
        internals.bare_apply(_NativeNorm), internals.node_class(_NativeNorm), gradients
    )

# The eager ops run only under _Norm, or where no gradient is wanted.
for _name in ("norm_tracking", "norm_grad", "check_norm"):
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")


def _setup_compiled(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    operands, (_mean, _var, *rest) = split_operands(inputs)
    options, save, mask = split_options(rest)
    if not save:
        raise ValueError("norm: save must be true when a gradient is needed")
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    save_for_backward(ctx, operands, output, options, mask)


def _backward_compiled(ctx: Any, grads: list[Tensor | None]) -> Gradients:
    if grads[0] is None:
        return (None,) * len(ctx.needs_input_grad)
    return _Norm.backward(ctx, grads[0])


torch.library.register_autograd(
    "ridgeline::norm", _backward_compiled, setup_context=_setup_compiled, lib=library
)
