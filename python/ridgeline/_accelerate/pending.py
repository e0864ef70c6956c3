"""The functions that a rewritten `forward` calls in place of `f(x)`, `a + b` and `a += b`.

Given ordinary values, each does just what it replaces. The rewrite guarantees that a `Pending` has
one holder, and goes to exactly one of these functions at a time.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ridgeline._accelerate import activations, known
from ridgeline._accelerate.deferred import Pending, PendingConvolution, PendingNorm


def settle(value: Any, obstacle: str) -> Any:
    return value.run(obstacle) if isinstance(value, Pending) else value


def hold(value: Any, obstacle: str, *callees: Any) -> Any:
    """Keeps `value` pending only if all of `callees` may run before it."""
    if isinstance(value, Pending):
        for callee in callees:
            if not known.may_overtake(callee, value.layer):
                return value.run(obstacle)
    return value


def call(callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(value) is PendingNorm:
        activation = known.activation_of(callee, args, kwargs)
        if activation is not None:
            obstacle = value.obstacle_to(activation)
            if obstacle is None:
                return value.activated(activation)
            return callee(value.run(obstacle), *args, **kwargs)
    if args or kwargs:
        value = value.run(_obstacle(callee)) if isinstance(value, Pending) else value
        return callee(value, *args, **kwargs)

    if isinstance(value, Pending):
        if type(value) is PendingConvolution and known.is_deferrable(callee):
            return through_tail(value.into(callee))
        if known.is_transparent(callee):
            return value
        if known.is_sequence(callee):
            return _through(callee, value)
        value = value.run(_obstacle(callee))
    elif not isinstance(value, Tensor):
        return callee(value)

    if type(callee) in known.CONVOLUTIONS:
        waits = known.is_biased_convolution(callee) and value.dim() == len(callee.kernel_size) + 2
        return PendingConvolution(callee, value, None) if waits else callee(value)
    if known.is_deferrable(callee):
        return through_tail(PendingNorm(callee, value, None, None))
    if known.is_sequence(callee):
        return _through(callee, value)
    forward = known.open_forward(callee)
    return callee(value) if forward is None else forward(callee, value)


def call_method(value: Any, name: str) -> Any:
    """In place of `value.relu()`."""
    if type(value) is PendingNorm:
        return value.activated(activations.METHODS[name])
    return getattr(settle(value, ""), name)()


def _through(layers: Any, value: Any) -> Any:
    for layer in layers:
        value = call(layer, value)
    return value


def through_tail(norm: PendingNorm) -> Any:
    value = norm
    for name in norm.layer._tail:
        value = call(getattr(norm.layer, name), value)
    return value


def _obstacle(callee: Any) -> str:
    if not isinstance(callee, nn.Module):
        return "a function that cannot be fused comes next"
    if known.is_hooked(callee):
        return f"the {type(callee).__name__} that comes next has hooks"
    return f"the {type(callee).__name__} that comes next cannot be fused"


_UNLIKE = "what is added to it differs in shape, dtype or layout, or is a second term"
_BOTH = "it is the residual of another norm, or is added in place to another tensor"


def add(left: Any, right: Any) -> Any:
    total = None
    if type(right) is PendingNorm and type(left) is PendingConvolution:
        left = left.run(_UNLIKE)
    if isinstance(left, Pending):
        right = settle(right, _BOTH)
        total = left.plus(right)
    elif type(right) is PendingNorm and isinstance(left, Tensor) and left.layout == torch.strided:
        # The strides must agree, since a sum takes those of its first term.
        total = right.plus(left) if left.stride() == right.input.stride() else None
    return settle(left, _UNLIKE) + settle(right, _UNLIKE) if total is None else total


def add_in_place(left: Any, right: Any) -> Any:
    right = settle(right, _BOTH)
    total = left.plus(right) if isinstance(left, Pending) else None
    if total is not None:
        return total
    left = settle(left, _UNLIKE)
    left += right
    return left
