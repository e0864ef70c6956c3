"""One autograd node for many weights, in eager mode and in compiled code."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ridgeline._torch import internals, library, ops
from ridgeline._torch.errors import check_not_partly_meta, raise_clearly
from ridgeline._torch.modes import needs_plain_backward
from ridgeline._weight_norm import plain

weight_norm_eager = ops.weight_norm_eager.default
_weight_norm_grad = ops.weight_norm_grad.default

_V, _G = 1, 2
Gradients = list[Tensor | None]


def _backward(
    ctx: Any, grads: Sequence[Tensor | None], saved: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    """`saved` is the vs, the gs and the norms. An unused weight's gradients stay None."""
    count = len(ctx.dims)
    vs, gs = saved[:count], saved[count:-1]
    wanted = [
        0 if grads[i] is None else needs[i] * _V + needs[count + i] * _G for i in range(count)
    ]
    used = [grad for grad, bits in zip(grads, wanted, strict=False) if bits and grad is not None]
    results: Gradients = [None] * (2 * count)
    if not used:
        return results

    if needs_plain_backward(used[0]):
        found = []
        for i, grad in zip((i for i in range(count) if wanted[i]), used, strict=True):
            pair = plain.gradients(grad, vs[i], gs[i], ctx.dims[i], ctx.eps)
            found += [tensor for bit, tensor in zip((_V, _G), pair, strict=True) if wanted[i] & bit]
    else:
        try:
            found = _weight_norm_grad(
                used, vs, gs, saved[-1], ctx.dims, wanted, ctx.eps, ctx.pooled
            )
        except RuntimeError as error:
            raise_clearly(error)
    remaining = iter(found)
    for i, bits in enumerate(wanted):
        if bits & _V:
            results[i] = next(remaining)
        if bits & _G:
            results[count + i] = next(remaining)
    return results


class _WeightNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dims: list[int], eps: float, pooled: bool, *inputs: Tensor) -> Any:
        count = len(dims)
        *weights, norms = weight_norm_eager(inputs[:count], inputs[count:], dims, eps, True, pooled)
        ctx.dims, ctx.eps, ctx.pooled = dims, eps, pooled
        ctx.set_materialize_grads(False)
        needs = ctx.needs_input_grad[3:]
        if not all(needs):
            frozen = [w for i, w in enumerate(weights) if not (needs[i] or needs[count + i])]
            ctx.mark_non_differentiable(*frozen)
        if count == 1:
            ctx.save_for_backward(*inputs, norms)
        else:
            # Autograd would free saved tensors in the first backward through any one output.
            ctx.kept = (*inputs, norms)
            ctx.versions = internals.versions(inputs)
        return tuple(weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        count = len(grads)
        saved = ctx.saved_tensors if count == 1 else ctx.kept
        now = internals.versions(saved)
        for i, version in enumerate(getattr(ctx, "versions", ())):
            if now[i] != version and grads[i % count] is not None:
                raise RuntimeError(
                    f"weight_norm: {'vg'[i // count]} of weight {i % count}, needed for gradient"
                    " computation, has been modified by an inplace operation"
                )
        return None, None, None, *_backward(ctx, grads, saved, ctx.needs_input_grad[3:])


eager_weights = internals.bare_apply(_WeightNorm)

for _name in ("eager", "grad", "out", "grad_out"):
    library.impl(f"weight_norm_{_name}", torch.library.fallthrough_kernel, "Autograd")
library.impl("check_weight_norm", torch.library.fallthrough_kernel, "Autograd")


def _setup_compiled(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    vs, gs, ctx.dims, ctx.eps, save, ctx.pooled = inputs
    if not save:
        raise ValueError("weight_norm: save must be true when a gradient is needed")
    ctx.needs = [tensor.requires_grad for tensor in (*vs, *gs)]
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*vs, *gs, output[-1])


def _backward_compiled(ctx: Any, grads: Gradients) -> tuple[Any, ...]:
    found = _backward(ctx, grads, ctx.saved_tensors, ctx.needs)
    count = len(ctx.dims)
    return found[:count], found[count:], None, None, None, None


torch.library.register_autograd(
    "ridgeline::weight_norm", _backward_compiled, setup_context=_setup_compiled, lib=library
)


def _forward_shapes(
    vs: list[Tensor], gs: list[Tensor], dims: list[int], eps: float, save: bool, pooled: bool
) -> list[Tensor]:
    check_not_partly_meta("weight_norm", (*vs, *gs))
    widest = functools.reduce(torch.promote_types, (v.dtype for v in vs), torch.float32)
    norms = vs[0].new_empty(sum(g.numel() for g in gs), dtype=widest)
    return [torch.empty_like(v) for v in vs] + [norms] * save


def _backward_shapes(
    grads: Any, vs: Any, gs: Any, norms: Any, dims: Any, wanted: Any, *scalars: Any
) -> Any:
    return [
        torch.empty_like(like)
        for v, g, bits in zip(vs, gs, wanted, strict=True)
        for bit, like in ((_V, v), (_G, g))
        if bits & bit
    ]


torch.library.register_fake("ridgeline::weight_norm", _forward_shapes, lib=library)
torch.library.register_fake("ridgeline::weight_norm_eager", _forward_shapes, lib=library)
torch.library.register_fake("ridgeline::weight_norm_grad", _backward_shapes, lib=library)
