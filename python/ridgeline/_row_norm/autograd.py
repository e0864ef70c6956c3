"""First derivatives through the kernels, and what the ops return, for tracing.

bindings/torch/eager/row_norm_call.cpp follows this for plain tensors.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ridgeline._activation import NONE
from ridgeline._row_norm import plain
from ridgeline._row_norm.options import (
    FLOATS,
    LAYER,
    OPERANDS,
    Options,
    gradient_bits,
    split_operands,
)
from ridgeline._torch import internals, library, native, ops
from ridgeline._torch.errors import call_clearly, check_not_partly_meta
from ridgeline._torch.modes import needs_plain_backward

Gradients = tuple[Tensor | None, ...]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    """A sum is saved in place of its terms. The output is not, so callers may overwrite it."""
    operands, (*options, save) = split_operands(inputs)
    if not save:
        raise ValueError("row_norm: save must be true when a gradient is needed")
    _, *sums, statistics = output
    terms = (operands.input, operands.input_bias, operands.add)
    varies = any(term is not None and term.requires_grad for term in terms)
    ctx.mark_non_differentiable(statistics, *(() if varies else sums))
    ctx.set_materialize_grads(False)
    ctx.options, ctx.term_dtypes = options, ()
    if sums:
        last = operands.input if operands.add is None else operands.add
        ctx.term_dtypes = (FLOATS.index(operands.input.dtype), FLOATS.index(last.dtype))
        operands = operands._replace(input=sums[0], add=None)
    # Only an activation needs the shift's values, so the scale may stand in for its shape.
    scale, shift = operands.scale, operands.shift
    alike = scale is not None and shift is not None and scale.dtype == shift.dtype
    if alike and Options(*options).activation == NONE:
        operands = operands._replace(shift=scale)
    ctx.save_for_backward(*operands, statistics)


def gradients(ctx: Any, grad: Tensor | None, grad_sum: Tensor | None, saved: Any) -> Gradients:
    operands, (statistics,) = split_operands(saved)
    options, dtypes = Options(*ctx.options), ctx.term_dtypes
    found: dict[str, Any] = {}
    if grad is None:
        if grad_sum is not None:
            found = plain.gradients_of_sum(grad_sum, operands, options)._asdict()
    elif needs_plain_backward(grad) or (grad_sum is not None and needs_plain_backward(grad_sum)):
        found = plain.gradients(grad, grad_sum, operands, bool(dtypes), options)._asdict()
    else:
        wanted = [name for name, need in zip(OPERANDS, ctx.needs_input_grad, strict=False) if need]
        if "input" in wanted and "add" in wanted and dtypes[0] == dtypes[1]:
            wanted.remove("add")
        arguments = (*operands, statistics, *options, dtypes, gradient_bits(wanted))
        results = call_clearly(ops.row_norm_grad.default, grad, grad_sum, *arguments)
        found = dict(zip(wanted, results, strict=True))
        found.setdefault("add", found.get("input"))
    pairs = itertools.zip_longest(OPERANDS, ctx.needs_input_grad)
    return tuple(found.get(name) if need else None for name, need in pairs)


def _backward(ctx: Any, grads: list[Tensor | None]) -> Gradients:
    return gradients(ctx, grads[0], grads[1] if ctx.term_dtypes else None, ctx.saved_tensors)


torch.library.register_autograd("ridgeline::row_norm", _backward, setup_context=_save, lib=library)
for _name in ("row_norm_grad", "check_row_norm"):
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")

if native is not None:

    class _NativeRowNorm(torch.autograd.Function):
        """Both passes are C functions. Compiled autograd traces this `backward` instead."""

        forward = staticmethod(native.row_norm_forward)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
            return _backward(ctx, list(grads))

    native.bind_row_autograd(
        internals.bare_apply(_NativeRowNorm), internals.node_class(_NativeRowNorm), gradients
    )


@torch.library.register_fake("ridgeline::row_norm", lib=library)
def _row_norm(*arguments: Any) -> list[Tensor]:
    operands, (*scalars, save) = split_operands(arguments)
    check_not_partly_meta("row_norm", operands)
    input, options = operands.input, Options(*scalars)
    others = [axis for axis in range(input.dim()) if axis not in options.axes()]
    like: dict[str, Any] = {"dtype": FLOATS[options.out_dtype], "device": input.device}
    if options.contiguous:
        results = [torch.empty_permuted(input.shape, others + options.axes(), **like)]
    else:
        results = [torch.empty_like(input, **like)]
    if options.returns_sum or (save and operands.add is not None):
        results.append(torch.empty_like(input, dtype=operands.sum_dtype()))
    if save:
        shape = (2 if options.kind == LAYER else 1, math.prod(input.shape[a] for a in others))
        wide = torch.promote_types(input.dtype, torch.float32)
        results.append(input.new_empty(shape, dtype=wide))
    return results


@torch.library.register_fake("ridgeline::check_row_norm", lib=library)
def _check_row_norm(*arguments: Any) -> None:
    return None


@torch.library.register_fake("ridgeline::row_norm_grad", lib=library)
def _row_norm_grad(grad_output: Tensor, grad_sum: Tensor | None, *arguments: Any) -> list[Tensor]:
    operands, (statistics, *_, codes, wanted) = split_operands(arguments)
    check_not_partly_meta("row_norm_backward", (grad_output, grad_sum, *operands, statistics))
    input = operands.input
    dtypes = dict(zip(("input", "add"), (FLOATS[code] for code in codes), strict=False))
    return [
        torch.empty_like(input, dtype=dtypes.get(name))
        if name in ("input", "add")
        else like.new_empty(like.shape)
        for name, like in operands._asdict().items()
        if wanted & gradient_bits([name])
    ]
