"""What a rewritten method calls. Given ordinary values, each function does what it replaces.

A `Pending` goes to `call`, `call_each`, `call_with` or `add` only where it is read for the last
time, so they are free to change it. `place` is the file and line, for `explain`.

This file serves `torch.compile` and states the rule. bindings/torch/eager/chain.cpp has the same
functions for plain tensors in eager mode.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ridgeline._accelerate import norms, pending, rules
from ridgeline._accelerate.pending import Pending, Waiting, current, finish_all, result_of
from ridgeline._accelerate.rules import Rule, rule_of
from ridgeline._accelerate.stock import TENSOR_METHODS as TENSOR_METHODS
from ridgeline._activation import Activation
from ridgeline._norm import sync
from ridgeline._torch import internals, native
from ridgeline._torch.errors import is_dense
from ridgeline._weight_norm.forms import Hook

WAITING = "_ridgeline_waiting"
"""The keyword argument of a rewritten method."""

SETTINGS = (bool, int, float, str, NoneType, nn.Module)
INDEXED = (list, tuple, dict, str, nn.ModuleList, nn.ModuleDict, nn.Sequential, Tensor)

_NO_PROPERTY = (*SETTINGS, FunctionType)

Following = tuple[str | None, ...]
"""The names of the children that a result is likely to pass next. None is any other layer."""


def enter(rule: Rule, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An installed method, as other code calls it."""
    tracing = rule.role != rules.NORM and internals.is_tracing()
    if tracing or not rules.guards_hold(rule.guards, module, rule.name):
        return getattr(type(module), rule.name)(module, *args, **kwargs)
    if rule.role == rules.UNKNOWN:
        return rule.traced(module, *args, **kwargs)
    if rule.role != rules.NORM:
        return run(rule.traced, (module, *args), kwargs)
    if len(args) != 1 or kwargs or not norms.fits(module, rule, args[0]):
        return norms.forward(rule, module, *args, **kwargs)
    waiting: Waiting = []
    reason = norms.HOOKED if internals.is_hooked(module) else None
    return result_of(waiting, _defer(waiting, "", module, rule, args[0]), reason)


def run(rewritten: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a rewritten method, and leaves nothing pending."""
    waiting: Waiting = []
    reason = (rewritten.ridgeline_place, pending.LEAVES, "")  # type: ignore[attr-defined]
    if internals.in_compiled_code():  # the compiler cannot resume inside `try`
        result = result_of(waiting, rewritten(*args, **kwargs, **{WAITING: waiting}), reason)
        finish_all(waiting, reason)
        return result
    try:
        return result_of(waiting, rewritten(*args, **kwargs, **{WAITING: waiting}), reason)
    finally:
        finish_all(waiting, reason)


def settle(waiting: Waiting, place: str, value: Any) -> Any:
    return result_of(waiting, value, (place, pending.NEEDED, ""))


def flush(waiting: Waiting, place: str) -> None:
    finish_all(waiting, (place, pending.OVERTAKEN, ""))


def leave(waiting: Waiting, place: str, value: Any) -> Any:
    value = settle(waiting, place, value)
    flush(waiting, place)
    return value


def expect(waiting: Waiting, place: str, value: Any, harmless: tuple[type, ...]) -> Any:
    """For an operand whose type decides what an operator does."""
    if waiting:
        kind = nn.Module if harmless is SETTINGS and rules.is_module(value) else type(value)
        # Indexing may copy a tensor's values, and so read statistics that a norm has yet to write.
        if kind not in harmless or (kind is Tensor and any(w.layer is not None for w in waiting)):
            flush(waiting, place)
    return value


def _before_lookup(waiting: Waiting, place: str, owner: Any, name: str) -> None:
    if waiting and not issubclass(type(owner), ModuleType):
        stored = rules.is_module(owner) and isinstance(
            getattr(type(owner), name, None), _NO_PROPERTY
        )
        if not stored:
            flush(waiting, place)


def attribute(waiting: Waiting, place: str, owner: Any, name: str, *default: Any) -> Any:
    _before_lookup(waiting, place, owner, name)
    return getattr(owner, name, *default)


def has_attribute(waiting: Waiting, place: str, owner: Any, name: str) -> bool:
    _before_lookup(waiting, place, owner, name)
    return hasattr(owner, name)


def method(waiting: Waiting, place: str, owner: Any, name: str, *default: Any) -> Any:
    """An attribute that is about to be called."""
    found = attribute(waiting, place, owner, name, *default)
    # The compiler cannot tell the type of such a method, and `step` will ask.
    built_in = issubclass(type(owner), (Tensor, list, dict, set, tuple, str))
    return functools.partial(found) if built_in else found


def iterate(waiting: Waiting, place: str, items: Iterable[Any]) -> Iterable[Any]:
    return items if rules.is_stock_container(items) else _flushing(waiting, place, items)


def _flushing(waiting: Waiting, place: str, items: Iterable[Any]) -> Iterator[Any]:
    flush(waiting, place)
    for item in items:
        yield item
        flush(waiting, place)


def call(
    waiting: Waiting, place: str, callees: Sequence[Any], value: Any, owner: Any, then: Following
) -> Any:
    """In place of `f(g(value))`, with `callees` in that order."""
    return call_each(waiting, place, callees[::-1], value, owner, then)


def call_each(
    waiting: Waiting, place: str, layers: Iterable[Any], value: Any, owner: Any, then: Following
) -> Any:
    """In place of `for layer in layers: value = layer(value)`."""
    children = internals.children(owner) if then else {}
    ahead = [... if name is None else children.get(name) for name in then]
    return _through(waiting, place, layers, value, ahead)


def _through(waiting: Waiting, place: str, layers: Any, value: Any, ahead: list[Any]) -> Any:
    stock = rules.is_stock_container(layers)
    rest = list(layers) if stock else []
    for layer in layers if stock else _flushing(waiting, place, layers):
        rest = rest[1:]
        value = step(waiting, place, layer, value, rest + ahead)
    return value


def _leads_to_norm(ahead: Iterable[Any]) -> bool | None:
    """A guess, which decides only who adds a bias. None if these layers do nothing."""
    for layer in ahead:
        rule = rule_of(layer)
        if rule.role == rules.SEQUENCE:
            if (found := _leads_to_norm(layer)) is not None:
                return found
        elif layer is not None and not rules.is_transparent(layer, rule):
            return layer is ... or rule.role == rules.NORM
    return None


def step(waiting: Waiting, place: str, callee: Any, value: Any, ahead: list[Any]) -> Any:
    """In place of `callee(value)`."""
    value, rule = current(value), rule_of(callee)
    if rule.role == rules.SEQUENCE:
        return _through(waiting, place, callee, value, ahead)
    if rules.is_transparent(callee, rule) and isinstance(value, (Pending, Tensor)):
        return value
    if type(value) is Pending and value.layer is not None:
        if (activation := rules.activation_of(callee, rule)) is not None:
            value = _activate(waiting, place, value, activation)
            if type(value) is not Pending:
                return value
        value = result_of(waiting, value, why_not_fused(place, callee))

    if rule.role == rules.PARENT:
        return rule.traced(callee, settle(waiting, place, value), **{WAITING: waiting})
    if len(waiting) > (type(value) is Pending):
        pending.make_way(waiting, place, callee, rule, value)
    if type(value) is Pending and not (
        rule.role == rules.NORM and _takes_bias(callee, rule, value)
    ):
        value = settle(waiting, place, value)
    if rule.role == rules.NORM and (type(value) is Pending or norms.fits(callee, rule, value)):
        return _defer(waiting, place, callee, rule, value)
    withholds = rule.role == rules.CONVOLUTION and pending.may_withhold_bias(callee, value)
    if withholds and _leads_to_norm(ahead):
        waiting.append(Pending(pending.convolve_without_bias(callee, value), callee.bias))
        return waiting[-1]
    return callee(value)


def why_not_fused(place: str, callee: Any) -> norms.Reason:
    if not rules.is_module(callee):
        return place, pending.NEXT, "function"
    template = pending.NEXT_HAS_HOOKS if internals.is_hooked(callee) else pending.NEXT
    return place, template, type(callee).__name__


def _takes_bias(norm: nn.Module, rule: Rule, work: Pending) -> bool:
    # The bias's gradient cancels only in the sum over all ranks.
    return norms.fits(norm, rule, work.input) and not sync.synchronises(norm)


def _defer(waiting: Waiting, place: str, norm: nn.Module, rule: Rule, value: Any) -> Any:
    if type(value) is not Pending:
        value = Pending(value, None)
        waiting.append(value)
    value.layer, value.rule = norm, rule
    for name in rule.tail:
        value = step(waiting, place, getattr(norm, name), value, [])
    return value


def _activate(waiting: Waiting, place: str, work: Pending, activation: Activation) -> Any:
    """The output, or `work` itself if it had to be done alone."""
    obstacle = pending.obstacle_to(work, activation)
    if obstacle is None:
        return pending.finish(waiting, work, None, activation)
    result_of(waiting, work, (place, obstacle, ""))
    return work


def call_with(
    waiting: Waiting, place: str, callee: Any, value: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """In place of a call with further arguments, such as `F.leaky_relu(value, 0.2)`."""
    value = current(value)
    if type(value) is Pending and value.layer is not None:
        activation = rules.activation_of(callee, rules.NO_RULE, args, kwargs)
        if activation is not None:
            value = _activate(waiting, place, value, activation)
            if type(value) is not Pending:
                return value
        value = result_of(waiting, value, why_not_fused(place, callee))
    return callee(leave(waiting, place, value), *args, **kwargs)


def add(waiting: Waiting, place: str, left: Any, right: Any, in_place: bool) -> Any:
    left, right = current(left), current(right)
    unlike, second = (place, pending.UNLIKE, ""), (place, pending.SECOND_TERM, "")
    commutes = not in_place and type(right) is Pending and right.layer is not None
    if type(left) is Pending and not (commutes and left.layer is None):
        right = result_of(waiting, right, second)
        if pending.absorb(waiting, left, right):
            return left
    elif commutes:
        left = result_of(waiting, left, unlike)
        # The strides must agree, since a sum takes those of its first term.
        alike = (
            isinstance(left, Tensor) and is_dense(left) and left.stride() == right.input.stride()
        )
        if alike and pending.absorb(waiting, right, left):
            return right
    left = result_of(waiting, left, unlike)
    right = leave(waiting, place, result_of(waiting, right, second if in_place else unlike))
    if not in_place:
        return left + right
    left += right
    return left


TRACED = sys.modules[__name__]
EAGER: Any = TRACED
"""The runtimes that rewritten methods are given."""

if native is not None:
    native.bind_rules(rules, Hook)
    native.bind_chain(TRACED, pending, norms)
    _in_cpp = {name: getattr(native, name) for name in dir(native) if name in globals()}
    EAGER = SimpleNamespace(**globals() | _in_cpp)
