"""The functions that a rewritten `forward` calls in place of `f(x)`, `a + b` and `a += b`.

Given ordinary values, each does just what it replaces. The rewrite guarantees that a `Pending` has
one holder, and goes to exactly one of these functions at a time.
"""

from typing import Any

from torch import Tensor, nn

from ridgeline._accelerate import known
from ridgeline._norm.layer import FusedNorm
from ridgeline._torch import needs_grad


class Pending:
    """A norm that has been called, but has not run yet."""

    def __init__(self, norm: FusedNorm, input: Tensor, residual: Tensor | None) -> None:
        self.norm = norm
        self.input = input
        self.residual = residual

    def run(self, obstacle: str) -> Tensor:
        return self.norm._fused(self.input, self.residual, None, 0.0, obstacle)

    def can_activate(self, name: str) -> bool:
        # A smooth activation's backward reads the residual, which the model may yet overwrite.
        if self.residual is None or name in ("relu", "leaky_relu"):
            return True
        return not needs_grad((self.input, self.residual, self.norm.weight, self.norm.bias))

    def can_add(self, other: Any) -> bool:
        input = self.input
        return (
            self.residual is None
            and type(other) in (Tensor, nn.Parameter, type(input))
            and other.shape == input.shape
            and other.dtype == input.dtype
            and other.device == input.device
            and other.layout == input.layout
        )


def settle(value: Any, obstacle: str) -> Any:
    return value.run(obstacle) if type(value) is Pending else value


def hold(value: Any, obstacle: str, *callees: Any) -> Any:
    """Keeps `value` pending only if all of `callees` may run before it."""
    if type(value) is Pending:
        for callee in callees:
            if not known.may_overtake(callee, value.norm):
                return value.run(obstacle)
    return value


def call(callee: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(value) is Pending:
        activation = known.activation_of(callee, args, kwargs)
        if activation is None:
            if not args and not kwargs and known.is_transparent(callee):
                return value
            value = value.run(_obstacle(callee))
        elif value.can_activate(activation[0]):
            return value.norm._fused(value.input, value.residual, *activation, None)
        else:
            value = value.run("this activation's backward would need the residual unchanged")
    if not args and not kwargs and isinstance(value, Tensor):
        if known.is_deferrable(callee):
            return Pending(callee, value, None)
        forward = known.open_forward(callee)
        if forward is not None:
            return forward(callee, value)
    return callee(value, *args, **kwargs)


def _obstacle(callee: Any) -> str:
    if not isinstance(callee, nn.Module):
        return "a function that cannot be fused comes next"
    if known.is_hooked(callee):
        return f"the {type(callee).__name__} that comes next has hooks"
    return f"the {type(callee).__name__} that comes next cannot be fused"


_UNLIKE = "what is added to it differs in shape, dtype or layout, or is a second term"
_BOTH = "it is the residual of another norm, or is added in place to another tensor"


def add(left: Any, right: Any) -> Any:
    if type(left) is Pending:
        right = settle(right, _BOTH)
        if left.can_add(right):
            return Pending(left.norm, left.input, right)
    elif type(right) is Pending and right.can_add(left) and left.stride() == right.input.stride():
        # The strides must agree, since a sum takes those of its first term.
        return Pending(right.norm, right.input, left)
    return settle(left, _UNLIKE) + settle(right, _UNLIKE)


def add_in_place(left: Any, right: Any) -> Any:
    right = settle(right, _BOTH)
    if type(left) is Pending and left.can_add(right):
        return Pending(left.norm, left.input, right)
    left = settle(left, _UNLIKE)
    left += right
    return left
