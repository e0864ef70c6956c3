"""Picks the route for one call of weight norm."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ridgeline._torch import internals, ops
from ridgeline._torch.errors import check_stand_ins, raise_clearly
from ridgeline._torch.modes import expects_pytorch_functions, needs_grad, needs_plain_ops
from ridgeline._weight_norm import plain
from ridgeline._weight_norm.autograd import eager_weights, weight_norm_eager


def dim_code(dim: int | None) -> int:
    if not (dim is None or isinstance(dim, int)):
        raise TypeError(f"weight_norm: dim must be an int or None, got {type(dim).__name__}")
    return -1 if dim is None else dim


def weights(
    vs: Sequence[Tensor], gs: Sequence[Tensor], dims: list[int], eps: float, pooled: bool = False
) -> Sequence[Tensor]:
    """With `pooled` the results may share one allocation. A dim of -1 is the whole tensor."""
    inputs = (*vs, *gs)
    if has_torch_function(inputs):
        if eps == 0 and expects_pytorch_functions(*inputs):
            return [internals.pytorch_weight_norm(*each) for each in zip(vs, gs, dims, strict=True)]
        return handle_torch_function(weights, inputs, vs, gs, dims, eps)
    # A sharded weight (DTensor) knows how to run plain ops, but not ours.
    if needs_plain_ops() or hasattr(vs[0], "device_mesh"):
        for v, g, dim in zip(vs, gs, dims, strict=True):
            check_stand_ins(ops.check_weight_norm, (v, g), (), (dim, eps))
        return [plain.weight(*weight, eps) for weight in zip(vs, gs, dims, strict=True)]
    if torch.compiler.is_compiling():
        return ops.weight_norm(list(vs), list(gs), dims, eps, True, False)[:-1]
    try:
        if needs_grad(inputs):
            return eager_weights(dims, eps, pooled, *inputs)
        return weight_norm_eager(vs, gs, dims, eps, False, pooled)
    except RuntimeError as error:
        raise_clearly(error)
