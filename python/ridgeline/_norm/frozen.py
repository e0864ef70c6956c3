"""Frozen batch norm, with its add and gate. `accelerate` calls this in eager mode only.

bindings/torch/eager/frozen_norm_call.cpp follows it for plain tensors.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline._activation import Activation
from ridgeline._row_norm.options import FLOATS
from ridgeline._torch import internals, library, native, ops
from ridgeline._torch.errors import call_clearly
from ridgeline._torch.modes import needs_grad, needs_plain_backward


class Constants(NamedTuple):
    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    eps: float


def _gradients(ctx: Any, grad: Tensor, saved: Any) -> tuple[Tensor | None, ...]:
    coefficients, mask = saved
    needs = ctx.needs_input_grad
    dtypes = [dtype if need else None for dtype, need in zip(ctx.dtypes, needs, strict=False)]
    op = ops.frozen_norm_grad.default
    if needs_plain_backward(grad):  # they are linear in `grad`, so these are its factors
        with torch.no_grad(), internals.without_transforms():
            ones = coefficients.new_ones(()).expand(grad.shape)
            wide = [None if dtype is None else FLOATS.index(ones.dtype) for dtype in dtypes]
            factors = op(ones, coefficients, mask, *ctx.scalars, *wide)
        found = [grad * factor for factor in factors]
    else:
        found = call_clearly(op, grad, coefficients, mask, *ctx.scalars, *dtypes)
    return found[0] if needs[0] else None, found[-1] if needs[1] else None, None


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, residual: Tensor | None, rest: tuple[Any, ...]) -> Tensor:
        output, coefficients, *masks = ops.frozen_norm.default(input, residual, *rest, True)
        ctx.save_for_backward(coefficients, masks[0] if masks else None)
        ctx.scalars = (output.stride(), *rest[len(Constants._fields) : -1])
        ctx.dtypes = [None if t is None else FLOATS.index(t.dtype) for t in (input, residual)]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, grad, ctx.saved_tensors)


_apply = internals.bare_apply(_FrozenNorm)

if native is not None:

    class _NativeFrozenNorm(_FrozenNorm):
        """Both passes are C functions. Compiled autograd traces the `backward` above."""

        forward = staticmethod(native.frozen_norm_forward)

    native.bind_frozen_autograd(
        internals.bare_apply(_NativeFrozenNorm), internals.node_class(_NativeFrozenNorm), _gradients
    )

for _name in ("frozen_norm", "frozen_norm_grad"):
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")


@torch.library.register_fake("ridgeline::frozen_norm_grad", lib=library)
def _frozen_norm_grad(grad: Tensor, *arguments: Any) -> list[Tensor]:
    """For compiled autograd."""
    _, _, strides, _, _, *codes = arguments
    dtypes = [FLOATS[code] for code in codes if code is not None]
    return [grad.new_empty_strided(grad.shape, strides, dtype=dtype) for dtype in dtypes]


def frozen_norm(
    input: Tensor,
    residual: Tensor | None,
    constants: Constants,
    activation: Activation,
    dtype: torch.dtype,
) -> Tensor:
    rest = (*constants, activation.code, activation.negative_slope, FLOATS.index(dtype))
    if needs_grad((input, residual)):
        return call_clearly(_apply, input, residual, rest)
    return call_clearly(ops.frozen_norm.default, input, residual, *rest, False)[0]
