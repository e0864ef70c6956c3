"""What a rewritten method calls. Given ordinary values, each function does what it replaces.

A `Pending` goes to one of the `call` functions, `add` or `multiply` only where it is read for the
last time, so they are free to change it. Only a sum may have other readers, and keeps its value.
`place` is the file and line, for `explain`.

This file serves `torch.compile` and states the rule. bindings/torch/eager/chain.cpp has the same
functions for plain tensors in eager mode.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ridgeline._accelerate import formulas, fusions, norms, pending, pooling, readers, rules
from ridgeline._accelerate.pending import Pending, Waiting, current, finish_all, result_of
from ridgeline._accelerate.rules import Rule, rule_of
from ridgeline._accelerate.stock import TENSOR_METHODS as TENSOR_METHODS
from ridgeline._accelerate.symbols import AXIS_METHODS
from ridgeline._activation import Activation
from ridgeline._norm import sync
from ridgeline._torch import internals, native
from ridgeline._torch.errors import is_dense
from ridgeline._torch.modes import needs_grad
from ridgeline._weight_norm.forms import Hook

WAITING = "_ridgeline_waiting"
"""The keyword argument of a rewritten method."""

_PLAIN = (bool, int, float, str, NoneType, nn.Module)
SETTINGS = (*_PLAIN, Tensor)
INDEXED = (list, tuple, dict, str, nn.ModuleList, nn.ModuleDict, nn.Sequential, Tensor)

_NO_PROPERTY = (*_PLAIN, FunctionType)

Following = tuple[str | None, ...]
"""The names of the children that a result is likely to pass next. None is any other layer."""


def enter(rule: Rule, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An installed method, as other code calls it."""
    tracing = rule.role != rules.NORM and internals.is_tracing()
    first = (*args, *kwargs.values(), None)[0]
    if (
        tracing
        or rules.is_faster_plain(module, first)
        or not rules.guards_hold(rule.guards, module, rule.name)
    ):
        return getattr(type(module), rule.name)(module, *args, **kwargs)
    if rule.role == rules.UNKNOWN:
        return rule.traced(module, *args, **kwargs)
    waiting: Waiting = []
    has_one_input = len(args) == 1 and not kwargs
    if rule.role == rules.FORMULA:
        work = _defer_formula(waiting, "", module, rule, args[0]) if has_one_input else None
        if work is None:
            return norms.leave_to(type(module).forward, module, *args, **kwargs)
    elif rule.role != rules.NORM:
        return run(rule.traced, (module, *args), kwargs)
    elif has_one_input and norms.fits(module, rule, args[0]):
        work = _defer(waiting, "", module, rule, args[0])
    else:
        return norms.forward(rule, module, *args, **kwargs)
    return result_of(waiting, work, norms.HOOKED if internals.is_hooked(module) else None)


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


def share(waiting: Waiting, place: str, value: Any, only_added: bool) -> Any:
    """For a variable that will be read again, with `only_added` as nothing but a term of a sum."""
    # Autograd sees a fused sum beside its norm, not before it. Code that got hold of it could tell.
    if pending.is_sum(value) and (only_added or not needs_grad((value.input, value.residual))):
        value.shared = True
        return value
    return settle(waiting, place, value)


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
        # An operator may read statistics that a norm has yet to write.
        if kind not in harmless or (kind is Tensor and pending.writes_statistics(waiting)):
            flush(waiting, place)
    return value


def before_store(waiting: Waiting, place: str, items: Any, index: Any, adds: bool) -> None:
    """For `items[index] = ...`, or with `adds` for an augmented assignment of a number."""
    in_list = type(items) is list and type(index) is int and -len(items) <= index < len(items)
    if not in_list or (adds and type(items[index]) is not int):
        flush(waiting, place)


def _before_lookup(waiting: Waiting, place: str, owner: Any, name: str) -> None:
    is_query = type(owner) is Tensor and name in ("dtype", "ndim", "shape")
    if waiting and not is_query and not issubclass(type(owner), ModuleType):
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


def call_before_write(
    waiting: Waiting, place: str, callees: Sequence[Any], value: Any, owner: Any, then: Following
) -> Any:
    """The same where `value` is later written to. Unlike ours, a plain norm may not save it."""
    if torch.is_grad_enabled() and rule_of(callees[-1]).role == rules.FORMULA:
        value = leave(waiting, place, value)
        value = value.clone() if isinstance(value, Tensor) else value
    return call(waiting, place, callees, value, owner, then)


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
        elif (
            layer is not None
            and rule.role != rules.PERMUTATION
            and not rules.is_transparent(layer, rule)
        ):
            return layer is ... or rule.role in (rules.NORM, rules.FORMULA)
    return None


def step(waiting: Waiting, place: str, callee: Any, value: Any, ahead: list[Any]) -> Any:
    """In place of `callee(value)`."""
    value, rule = current(value), rule_of(callee)
    if rule.role == rules.SEQUENCE:
        return _through(waiting, place, callee, value, ahead)
    if rules.is_transparent(callee, rule) and isinstance(value, (Pending, Tensor)):
        return value
    if (
        type(value) is Pending
        and rule.role == rules.PERMUTATION
        and fusions.take_permutation(value, "permute", [callee.dims])
    ):
        return value
    if type(value) is Pending and value.layer is not None:
        fused = _fuse(waiting, place, value, callee, rules.activation_of(callee, rule))
        if fused is not None:
            return fused
        value = current(value)

    if rule.role == rules.PARENT:
        return _call_parent(waiting, place, callee, rule, value, (), {})
    if type(value) is Pending and value.taken_by is not None:
        value = settle(waiting, place, value)
    if len(waiting) > (type(value) is Pending):
        pending.make_way(waiting, place, callee, rule, value)
    if (
        rule.role == rules.FORMULA
        and (work := _defer_formula(waiting, place, callee, rule, value)) is not None
    ):
        return work
    if type(value) is Pending and not (
        rule.role == rules.NORM and _takes_bias(callee, rule, value)
    ):
        value = settle(waiting, place, value)
    if rule.role == rules.NORM and (type(value) is Pending or norms.fits(callee, rule, value)):
        return _defer(waiting, place, callee, rule, value)
    withholds = rule.role == rules.CONVOLUTION and pending.may_withhold_bias(callee, value)
    if withholds and _leads_to_norm(ahead):
        return _withhold_bias(waiting, callee, value)
    output = callee(value)
    if rule.releases_from and not is_compiling() and _has_elements(value, rule.releases_from):
        pooling.release_input(value, output)
    return output


def _has_elements(value: Any, least: int) -> bool:
    return type(value) is Tensor and value.requires_grad and value.numel() >= least


def _withhold_bias(waiting: Waiting, layer: Any, input: Tensor) -> Pending:
    waiting.append(Pending(pending.convolve_without_bias(layer, input), layer.bias))
    return waiting[-1]


def call_base(waiting: Waiting, place: str, method: Any, value: Any) -> Any:
    """In place of `return super().forward(value)`, as in a convolution that pads first."""
    value = leave(waiting, place, value)
    layer = getattr(method, "__self__", None)
    rule = rules.MODULES.get(getattr(method, "__func__", None), rules.NO_RULE)
    # Its class has another `forward`, and must have the stock one's helpers.
    guards = [guard for guard in rule.guards if guard[:2] != (None, "forward")]
    if (
        rule.role == rules.CONVOLUTION
        and rules.guards_hold(guards, layer)
        and pending.may_withhold_bias(layer, value)
    ):
        return _withhold_bias(waiting, layer, value)
    return method(value)


def _call_parent(
    waiting: Waiting, place: str, callee: Any, rule: Rule, value: Any, args: Any, kwargs: Any
) -> Any:
    if rules.is_faster_plain(callee, value.input if type(value) is Pending else value):
        return type(callee).forward(callee, leave(waiting, place, value), *args, **kwargs)
    if not (rule.takes_sum and pending.is_sum(value)):
        value = settle(waiting, place, value)
    return rule.traced(callee, value, *args, **kwargs, **{WAITING: waiting})


def why_not_fused(place: str, callee: Any) -> norms.Reason:
    if not rules.is_module(callee):
        return place, pending.NEXT, "function"
    template = pending.NEXT_HAS_HOOKS if internals.is_hooked(callee) else pending.NEXT
    return place, template, type(callee).__name__


def _takes_bias(norm: nn.Module, rule: Rule, work: Pending) -> bool:
    # The bias's gradient cancels only in the sum over all ranks.
    is_usual = work.axis is None and not pending.is_sum(work)
    return is_usual and norms.fits(norm, rule, work.input) and not sync.synchronises(norm)


def _defer(waiting: Waiting, place: str, norm: nn.Module, rule: Rule, value: Any) -> Any:
    if type(value) is not Pending:
        value = Pending(value)
        waiting.append(value)
    value.layer, value.rule = norm, rule
    for name in rule.tail:
        value = step(waiting, place, getattr(norm, name), value, [])
    return value


def _defer_formula(
    waiting: Waiting, place: str, norm: nn.Module, rule: Rule, value: Any
) -> Pending | None:
    """None if PyTorch must take the call."""
    formula = formulas.formula_for(norm, value.input if type(value) is Pending else value)
    if formula is None:
        return None
    if type(value) is Pending and not fusions.takes_before(formula, value):
        value = settle(waiting, place, value)
    work = Pending(value)
    if type(value) is Pending:
        waiting.remove(value)
        work.input, work.input_bias = value.input, value.input_bias
        if pending.is_sum(value):
            work.sum, value.taken_by = value, work
        else:
            value.input = None
    work.layer, work.rule, work.formula = norm, rule, formula
    waiting.append(work)
    return work


def _fuse(
    waiting: Waiting, place: str, work: Pending, callee: Any, activation: Activation | None
) -> Any:
    """In place of `callee(work)` for a pending norm. None if that has had to run alone instead."""
    reason = why_not_fused(place, callee)
    if activation is None:
        fusions.narrow_for(work, callee)
    elif work.formula is not None:
        if fusions.take_activation(work, activation):
            return work
    elif (obstacle := pending.obstacle_to(work, activation)) is None:
        return pending.finish(waiting, work, None, activation)
    else:
        reason = (place, obstacle, "")
    result_of(waiting, work, reason)
    return None


def call_with(
    waiting: Waiting, place: str, callee: Any, value: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """In place of a call with further arguments, such as `F.leaky_relu(value, 0.2)`."""
    value = current(value)
    if type(value) is Pending and value.layer is not None:
        activation = rules.activation_of(callee, rules.NO_RULE, args, kwargs)
        if (fused := _fuse(waiting, place, value, callee, activation)) is not None:
            return fused
    if (rule := rule_of(callee)).role == rules.PARENT:
        return _call_parent(waiting, place, callee, rule, current(value), args, kwargs)
    return callee(leave(waiting, place, value), *args, **kwargs)


def call_method(waiting: Waiting, place: str, value: Any, name: str, args: Any) -> Any:
    """In place of `value.name(*args)`, for one of `fusions.METHODS`."""
    value = current(value)
    if type(value) is Pending and name in AXIS_METHODS:
        if fusions.take_permutation(value, name, args):
            return value
    elif type(value) is Pending and fusions.take_cast(value, name, args):
        return settle(waiting, place, value)
    return getattr(leave(waiting, place, value), name)(*args)


def multiply(waiting: Waiting, place: str, left: Any, right: Any) -> Any:
    left = current(left)
    if type(left) is Pending and pending.absorb_factor(waiting, left, right):
        return left
    left = expect(waiting, place, settle(waiting, place, left), SETTINGS)
    return left * expect(waiting, place, right, SETTINGS)


def add(waiting: Waiting, place: str, left: Any, right: Any, in_place: bool) -> Any:
    for term in (left, right):
        if pending.is_sum(term):
            settle(waiting, place, term)
    left, right = current(left), current(right)
    unlike, second = (place, pending.UNLIKE, ""), (place, pending.SECOND_TERM, "")
    commutes = not in_place and type(right) is Pending and right.layer is not None
    if type(left) is Pending and not (commutes and left.layer is None):
        right = result_of(waiting, right, second)
        if pending.absorb(waiting, left, right, in_place):
            return left
    elif commutes:
        left = result_of(waiting, left, unlike)
        # The strides must agree, since a sum takes those of its first term.
        alike = (
            isinstance(left, Tensor) and is_dense(left) and left.stride() == right.input.stride()
        )
        alike = alike and not (right.formula and right.formula.options.contiguous)
        if alike and pending.absorb(waiting, right, left):
            return right
    left = result_of(waiting, left, unlike)
    right = result_of(waiting, right, second if in_place else unlike)
    if in_place:
        flush(waiting, place)
        left += right
        return left
    if not waiting and pending.can_wait_as_sum(left, right):
        # The wider term goes first, since it has the dtype that a norm will see.
        left, right = (right, left) if right.dtype.itemsize > left.dtype.itemsize else (left, right)
        waiting.append(Pending(left, residual=right))
        return waiting[-1]
    return expect(waiting, place, left, SETTINGS) + expect(waiting, place, right, SETTINGS)


TRACED = sys.modules[__name__]
EAGER: Any = TRACED
"""The runtimes that rewritten methods are given."""

if native is not None:
    native.bind_rules(rules, Hook)
    native.bind_chain(TRACED, pending, norms, readers)
    _in_cpp = {name: getattr(native, name) for name in dir(native) if name in globals()}
    EAGER = SimpleNamespace(**globals() | _in_cpp)
