"""Says what a callee is, at the moment of the call. `stock` fills the tables.

bindings/torch/eager/rules.cpp reads the same tables, and follows this file.
"""

import dataclasses
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import assume_constant_result, is_compiling, is_dynamo_compiling

from ridgeline._activation import LEAKY_RELU, PRELU, Activation
from ridgeline._torch import internals

UNKNOWN, NORM, ACTIVATION, CONVOLUTION, SEQUENCE, DROPOUT, READER, PARENT, FORMULA, PERMUTATION = (
    range(10)
)
"""A reader writes to no tensor. A parent has a rewritten `forward` that may leave work pending. A
formula is a norm of `formulas.py`."""

EXCLUDED = "_ridgeline_excluded"
EAGER_ONLY = "_ridgeline_eager_only"
"""Marks a module in which the compiler has nothing to gain from us, and gets the plain methods."""
LARGE_ONLY = "_ridgeline_large_only"
"""Marks one whose norms are all a single op of PyTorch's, and holds `LEAST_ELEMENTS`."""
LEAST_ELEMENTS = 1 << 22
"""On a GPU, a smaller input waits for the host, and PyTorch's op takes less of that than ours."""
WAS_HOOKED, WAS_IN_MODE = "_ridgeline_was_hooked", "_ridgeline_was_in_mode"

Guard = tuple[Any, str, Any]
"""An object, the name of an attribute, and its value. None stands for the module's class."""


@dataclasses.dataclass(eq=False)
class Rule:
    """What a function does, for as long as its guards hold."""

    role: int
    guards: Sequence[Guard] = ()
    owner: Any = None
    """The class or function that it describes."""
    code: int = 0
    """Which activation, or which kind of norm."""

    # Activations and dropout.
    parameters: tuple[tuple[str, Any], ...] = ()
    """Those after the input, with their defaults. A module has attributes of the same names."""
    required: tuple[tuple[str, Any], ...] = ()
    probability: str | None = None

    # Max pools.
    releases_from: int = 0
    """The elements from which `pooling.release_input` follows the call, or zero."""

    # Norms.
    ranks: tuple[int, int] = (0, 0)
    """The least and the most axes of an input with a batch."""
    tail: tuple[str, ...] = ()
    """The children that another library's `forward` goes on to call."""
    may_synchronise: bool = False
    swapped: bool = False

    # Methods that are installed on a module.
    name: str = "forward"
    entry: CodeType | None = None
    eager: Any = None
    traced: Any = None
    """The rewritten method, for the runtime in C++ and for the one in Python."""
    takes_sum: bool = False
    """Whether its input may be a pending sum."""

    facts: Any = None
    """The C++ keeps its reading of the rule here, so a rule must not change once it is in use."""


NO_RULE = Rule(UNKNOWN)
MODULES: dict[Any, Rule] = {}
"""By `forward`."""
FUNCTIONS: dict[int, Rule] = {}
"""By `id`, since a callee need not be hashable."""
ITERATORS: list[Any] = [list.__iter__, tuple.__iter__, range.__iter__]
CALL_GUARDS: list[Guard] = [(None, "__call__", None)]
"""They fail until `Module.__call__` has been found to be as expected."""


def is_module(value: object) -> bool:
    return issubclass(type(value), nn.Module)


@assume_constant_result
def _has_code(function: Any, code: CodeType) -> bool:
    """The compiler cannot read the code of PyTorch's functions, and watches the others' itself."""
    return function.__code__ is code


def guards_hold(guards: Sequence[Guard], module: Any, installed: str | None = None) -> bool:
    for owner, name, value in guards:
        if owner is None and name != installed and name in module.__dict__:
            return False
        if name == "__code__":
            if not _has_code(owner, value):
                return False
        elif getattr(type(module) if owner is None else owner, name, NO_RULE) is not value:
            return False
    return True


def _is_bound(method: MethodType, module: object) -> bool:
    return method.__self__ is module


def installed_rule(method: object, module: nn.Module) -> Rule | None:
    """If `install` has bound this method to this module."""
    if not isinstance(method, MethodType) or not _is_bound(method, module):
        return None
    rule = getattr(method.__func__, "ridgeline_rule", None)
    # `functools.wraps` copies the attribute to other people's wrappers.
    return rule if rule is not None and rule.entry is method.__func__.__code__ else None


def remembered(module: nn.Module, mark: str, condition: bool) -> bool:
    """The condition, which lasts through backward: a checkpoint must then repeat what it did."""
    if is_compiling():
        return condition
    if condition:
        module.__dict__[mark] = True
    elif not internals.in_backward():
        module.__dict__.pop(mark, None)
    return mark in module.__dict__


def rule_of(callee: Any) -> Rule:
    """NO_RULE, unless a call of this module would do just what the rule says."""
    if not is_module(callee):
        return NO_RULE
    # The compiler notices a change to `callee.forward`, but none to that entry of `__dict__`.
    bound = callee.forward
    if not isinstance(bound, MethodType) or not _is_bound(bound, callee):
        return NO_RULE
    function = bound.__func__ if isinstance(bound.__func__, FunctionType) else None
    rule = installed_rule(bound, callee) or MODULES.get(function)
    if (
        rule is None
        or not _only_calls_forward(callee)
        or not guards_hold(rule.guards, callee, "forward")
    ):
        return NO_RULE
    return rule


def _only_calls_forward(callee: nn.Module) -> bool:
    return (
        not remembered(callee, WAS_HOOKED, internals.is_hooked(callee))
        and not internals.is_compiled_in_place(callee)
        and EXCLUDED not in callee.__dict__
        and guards_hold(CALL_GUARDS, callee)
    )


def runs_own_forward(callee: nn.Module) -> bool:
    """Whether a call of it does what its class's `forward` does, and no more."""
    own = callee.__dict__
    rule = installed_rule(own.get("forward"), callee) or NO_RULE
    return ("forward" not in own or rule.role == PARENT) and _only_calls_forward(callee)


def is_faster_plain(module: nn.Module, input: Any) -> bool:
    """Whether the module's own methods are the faster ones, here and for this input."""
    # The compiler fuses layer and RMS norm with all their neighbours, which our kernels cannot.
    if internals.in_compiled_code() or is_compiling():
        return EAGER_ONLY in module.__dict__
    least = module.__dict__.get(LARGE_ONLY, 0)
    return least > 0 and isinstance(input, Tensor) and input.is_cuda and input.numel() < least


def is_transparent(callee: Any, rule: Rule) -> bool:
    """Whether it returns its input."""
    return rule.role == DROPOUT and (
        rule.probability is None or not callee.training or not getattr(callee, rule.probability)
    )


def is_stock_container(value: object) -> bool:
    """Whether iterating over it runs no code of the user's."""
    if (kind := type(value)) is tuple or kind is list or kind is range:
        return True
    iterator = getattr(kind, "__iter__", None)
    return any(iterator is stock for stock in ITERATORS)


def activation_of(
    callee: Any, rule: Rule, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
) -> Activation | None:
    """What `callee(x, *args, **kwargs)` is, if it can be fused."""
    if is_module(callee):
        if rule.role != ACTIVATION or args or kwargs:
            return None
        return _describe(rule, lambda name: getattr(callee, name))

    if is_dynamo_compiling():
        rule = next((each for each in FUNCTIONS.values() if each.owner is callee), NO_RULE)
    else:
        rule = FUNCTIONS.get(id(callee), NO_RULE)
    settings = dict(rule.parameters)
    given = dict(zip(settings, args, strict=False)) | (kwargs or {})
    # The function itself will say what is wrong with other arguments.
    valid = len(given) == len(args) + len(kwargs or ()) and all(name in settings for name in given)
    if rule is NO_RULE or not valid or not guards_hold(rule.guards, rule):
        return None
    return _describe(rule, (settings | given).__getitem__)


def _describe(rule: Rule, setting: Callable[[str], Any]) -> Activation | None:
    for name, required in rule.required:
        if isinstance(setting(name), Tensor) or setting(name) != required:
            return None
    if rule.code == LEAKY_RELU:
        slope = setting("negative_slope")
        return Activation(LEAKY_RELU, slope) if isinstance(slope, (float, int)) else None
    if rule.code == PRELU:
        slope = setting("weight")
        return Activation(PRELU, 0.0, slope) if type(slope) in (Tensor, nn.Parameter) else None
    return Activation(rule.code)
