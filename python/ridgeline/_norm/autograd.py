"""First derivatives through the kernels: one rule, for eager mode and for compiled code.

bindings/torch/eager/norm_call.cpp follows it for plain tensors.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from ridgeline._activation import NONE, RELU
from ridgeline._norm import plain
from ridgeline._norm.options import OPERANDS, Operands, Options, gradient_bits, split_operands
from ridgeline._torch import internals, library, native, ops
from ridgeline._torch.errors import call_clearly
from ridgeline._torch.modes import needs_plain_backward

Gradients = tuple[Tensor | None, ...]


def save_for_backward(
    ctx: Any, operands: Operands, results: list[Tensor], options: Options
) -> None:
    # The output is never saved, so callers may change it in place.
    _, statistics, mask, *_ = *results, None
    ctx.options = options
    if mask is not None:
        ctx.strides = operands.input.stride()
    if mask is not None or options.activation == NONE:
        operands = operands._replace(residual=None)
    ctx.save_for_backward(*operands, statistics, mask)


def unpack(ctx: Any, saved: Any) -> tuple[Operands, Tensor, Tensor | None]:
    """The operands, the statistics and the mask."""
    operands, (statistics, mask) = split_operands(saved)
    input = operands.input
    # The mask follows the input's layout, which saved-tensor hooks are free to change.
    if mask is not None and input.stride() != ctx.strides:
        axes = zip(ctx.strides, input.shape, strict=True)
        if any(stride == 0 and size > 1 for stride, size in axes):
            input = input.contiguous()
        else:
            input = input.new_empty_strided(input.shape, ctx.strides).copy_(input)
    return operands._replace(input=input), statistics, mask


def wanted_gradients(ctx: Any) -> list[str]:
    """Those to ask the kernel for. With no activation, the residual's is the output's."""
    activation = Options(*ctx.options).activation
    needed = [name for name, need in zip(OPERANDS, ctx.needs_input_grad, strict=False) if need]
    return [name for name in needed if name != "residual" or activation != NONE]


def in_order(ctx: Any, grad: Tensor, found: dict[str, Any]) -> Gradients:
    found = {"residual": grad} | found
    pairs = itertools.zip_longest(OPERANDS, ctx.needs_input_grad)
    return tuple(found[name] if need else None for name, need in pairs)


def _open_gates(input: Tensor, statistics: Tensor, mask: Tensor, options: Options) -> Tensor:
    """The mask as ones and zeros."""
    with torch.no_grad(), internals.without_transforms():
        scalars = (*options._replace(activation=RELU), gradient_bits(["residual"]))
        ones = torch.ones_like(input)
        return ops.norm_grad(ones, *Operands(input), statistics, mask, *scalars)[0]


def gradients(ctx: Any, grad: Tensor, saved: Any) -> Gradients:
    """The slope's gradient is by channel. Autograd sums it to its shape, and casts it."""
    operands, statistics, mask = unpack(ctx, saved)
    options = Options(*ctx.options)
    if needs_plain_backward(grad):
        gates = None if mask is None else _open_gates(operands.input, statistics, mask, options)
        found = plain.gradients(grad, operands, statistics, gates, options)
        return in_order(ctx, grad, found._asdict())
    wanted = wanted_gradients(ctx)
    arguments = (grad, *operands, statistics, mask, *options, gradient_bits(wanted))
    results = call_clearly(ops.norm_grad.default, *arguments)
    return in_order(ctx, grad, dict(zip(wanted, results, strict=True)))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, (running, options) = split_operands(arguments)
        results: list[Tensor] = ops.norm_tracking.default(*operands, *running, *options, True)
        save_for_backward(ctx, operands, results, options)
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
    operands, (_mean, _var, *options, save) = split_operands(inputs)
    if not save:
        raise ValueError("norm: save must be true when a gradient is needed")
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    save_for_backward(ctx, operands, output, Options(*options))


def _backward_compiled(ctx: Any, grads: list[Tensor | None]) -> Gradients:
    if grads[0] is None:
        return (None,) * len(ctx.needs_input_grad)
    return _Norm.backward(ctx, grads[0])


torch.library.register_autograd(
    "ridgeline::norm", _backward_compiled, setup_context=_setup_compiled, lib=library
)
