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


def call(callee: Any, value: Any) -> Any:
    """In place of `callee(value)`. It runs for every layer, so the usual cases come first."""
    if type(value) is PendingNorm:
        activation = known.activation_of(callee)
        if activation is not None:
            obstacle = value.obstacle_to(activation)
            return value.activated(activation) if obstacle is None else callee(value.run(obstacle))
    elif type(value) is PendingConvolution:
        if known.is_deferrable(callee):
            return through_tail(value.into(callee))
    elif isinstance(value, Tensor):
        if type(callee) in known.CONVOLUTIONS:
            if known.is_biased_convolution(callee) and value.dim() == len(callee.kernel_size) + 2:
                return PendingConvolution(callee, value, None)
            return callee(value)
        if known.is_deferrable(callee):
            return through_tail(PendingNorm(callee, value, None, None))
        forward = known.open_forward(callee)
        if forward is not None:
            return forward(callee, value)
        return _through(callee, value) if known.is_sequence(callee) else callee(value)
    else:
        return callee(value)

    if known.is_transparent(callee):
        return value
    if known.is_sequence(callee):
        return _through(callee, value)
    return call(callee, value.run(_obstacle(callee)))


def call_with(callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In place of a call with further arguments, such as `F.leaky_relu(value, 0.2)`."""
    if not args and not kwargs:
        return call(callee, value)
    if not isinstance(value, Pending):
        return callee(value, *args, **kwargs)
    obstacle: str | None = None
    if type(value) is PendingNorm and (found := activations.of_function(callee, *args, **kwargs)):
        obstacle = value.obstacle_to(found)
        if obstacle is None:
            return value.activated(found)
    return callee(value.run(obstacle or _obstacle(callee)), *args, **kwargs)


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
