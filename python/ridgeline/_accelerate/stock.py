"""Makes the rules for PyTorch's layers and functions, from code that is PyTorch's own."""

import contextlib
from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ridgeline._accelerate import foreign, pooling, rules
from ridgeline._accelerate.rules import Guard, Rule
from ridgeline._activation import GELU, HARDSWISH, LEAKY_RELU, PRELU, RELU, RELU6, SILU
from ridgeline._torch import internals
from ridgeline._torch.models import is_pytorchs, place_of

_IN_PLACE = (("inplace", False),)
_EXACT = (("approximate", "none"),)
_SLOPE = (("negative_slope", 0.01),)
_BOUNDS, _TO_SIX = (("min_val", -1.0), ("max_val", 1.0)), (("min_val", 0), ("max_val", 6))

# Working in place changes nothing, since no one else holds a pending result.
_ACTIVATIONS: tuple[tuple[Any, str, int, Any, Any, type | None], ...] = (
    # Where the function is, its name, its code, parameters and required values, and its module.
    (functional, "relu", RELU, _IN_PLACE, (), nn.ReLU),
    (functional, "relu6", RELU6, _IN_PLACE, (), None),
    (functional, "silu", SILU, _IN_PLACE, (), nn.SiLU),
    (functional, "hardswish", HARDSWISH, _IN_PLACE, (), nn.Hardswish),
    (functional, "gelu", GELU, _EXACT, _EXACT, nn.GELU),
    (functional, "prelu", PRELU, (("weight", None),), (), nn.PReLU),
    (functional, "leaky_relu", LEAKY_RELU, _SLOPE + _IN_PLACE, (), nn.LeakyReLU),
    (functional, "leaky_relu_", LEAKY_RELU, _SLOPE, (), None),
    (functional, "hardtanh", RELU6, _BOUNDS + _IN_PLACE, _TO_SIX, nn.Hardtanh),
    (functional, "hardtanh_", RELU6, _BOUNDS, _TO_SIX, None),
    (torch, "relu", RELU, (), (), None),
    (torch, "relu_", RELU, (), (), None),
)
CONVOLUTIONS = tuple(getattr(nn, f"Conv{kind}{n}d") for kind in ("", "Transpose") for n in "123")
READERS = (
    nn.Linear,
    nn.Upsample,
    *(getattr(nn, f"{kind}Pool{n}d") for kind in ("Avg", "Max") for n in "123"),
)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_HELPERS = (internals.CONVOLVE, internals.OUTPUT_PADDING, *internals.INSTANCE_NORM_HELPERS)

TENSOR_METHODS = {"relu": lambda x: x.relu(), "relu_": lambda x: x.relu_()}
"""A rewritten `forward` calls these in place of the methods."""


class ObstacleError(Exception):
    """Says why a module stays as it is."""


def pinned(owner: Any, name: str, function: Any) -> list[Guard]:
    """IPython's %autoreload keeps a function, and replaces its code."""
    code = [(function, "__code__", function.__code__)] if isinstance(function, FunctionType) else []
    return [(owner, name, function), *code]


def function_guards(owner: Any, name: str) -> list[Guard]:
    function = getattr(owner, name)
    if not is_pytorchs(function, name):
        raise ObstacleError(f"{owner.__name__}.{name} has been replaced ({place_of(function)})")
    guards = pinned(owner, name, function)
    for inner in function.__code__.co_names if isinstance(function, FunctionType) else ():
        if inner in (name, f"{name}_") and hasattr(torch, inner):
            guards += function_guards(torch, inner)
    return guards


def guards_with_functions(name: str, method: FunctionType) -> list[Guard]:
    """For a module's method, and for the functions of `torch.nn.functional` that it names."""
    guards = pinned(None, name, method)
    for inner in method.__code__.co_names:
        if callable(getattr(functional, inner, None)) and inner.islower():
            guards += function_guards(functional, inner)
    return guards


def class_guards(kind: type, names: Iterable[str] = ("forward", *_HELPERS)) -> list[Guard]:
    guards = []
    for name in (name for name in names if hasattr(kind, name)):
        method = getattr(kind, name)
        definer = next(base for base in kind.__mro__ if name in vars(base))
        qualified = internals.CALL_QUALIFIED_NAMES.get(name, f"{definer.__name__}.{name}")
        if (
            not is_pytorchs(method, qualified.rpartition(".")[2])
            or method.__qualname__ != qualified
        ):
            raise ObstacleError(f"{kind.__name__}.{name} has been replaced ({place_of(method)})")
        guards += guards_with_functions(name, method)
    return guards


def call_guards() -> list[Guard]:
    """Fusion goes past `Module.__call__`, so it must know all that a call can do."""
    guards = class_guards(nn.Module, internals.CALL_QUALIFIED_NAMES)
    for name in internals.CALL_QUALIFIED_NAMES:
        method = getattr(nn.Module, name)
        if unknown := internals.unknown_names_in_call(method.__code__):
            raise ObstacleError(
                f"this PyTorch's Module.{name} ({place_of(method)}) reads {min(unknown)}, which"
                " Ridgeline does not know"
            )
    return guards


def _learn_module(kind: Any, role: int, *more: str, **facts: Any) -> None:
    if kind.forward not in rules.MODULES:
        if kind.__module__.startswith("torch."):
            guards = class_guards(kind, ("forward", *_HELPERS, *more))
        else:
            guards = guards_with_functions("forward", kind.forward)
        rules.MODULES[kind.forward] = Rule(role, guards, kind, **facts)


def _learn_function(owner: Any, name: str, **facts: Any) -> None:
    function = TENSOR_METHODS[name] if owner is Tensor else getattr(owner, name)
    if id(function) not in rules.FUNCTIONS:
        guards = function_guards(owner, name)
        rules.FUNCTIONS[id(function)] = Rule(rules.ACTIVATION, guards, function, **facts)


def _learn_container(kind: Any) -> None:
    if class_guards(kind, ["__iter__"]) and kind.__iter__ not in rules.ITERATORS:
        rules.ITERATORS.append(kind.__iter__)


def _learn_call() -> None:
    if len(rules.CALL_GUARDS) == 1:
        rules.CALL_GUARDS[:] = call_guards()


def learn() -> None:
    """Adds the rules that are missing. What is patched just now may be learned another time."""

    def attempt(step: Any, *args: Any, **facts: Any) -> None:
        with contextlib.suppress(ObstacleError):
            step(*args, **facts)

    attempt(_learn_call)
    for owner, name, code, parameters, required, kind in _ACTIVATIONS:
        attempt(_learn_function, owner, name, code=code, parameters=parameters, required=required)
        if kind is not None:
            attempt(_learn_module, kind, rules.ACTIVATION, code=code, required=required)
    for name in TENSOR_METHODS:
        attempt(_learn_function, Tensor, name, code=RELU)
    for kind in (nn.MaxPool2d, nn.MaxPool3d):
        attempt(_learn_module, kind, rules.READER, releases_from=pooling.LEAST_ELEMENTS)
    for kinds, role in ((CONVOLUTIONS, rules.CONVOLUTION), (READERS, rules.READER)):
        for kind in kinds:
            attempt(_learn_module, kind, role)
    for kind in (nn.Sequential, nn.ModuleList):
        attempt(_learn_container, kind)
    attempt(_learn_module, nn.Sequential, rules.SEQUENCE, "__iter__")
    attempt(_learn_module, nn.Identity, rules.DROPOUT)
    for kind, probability in (*((k, "p") for k in _DROPOUTS), *foreign.loaded(foreign.DROPOUTS)):
        attempt(_learn_module, kind, rules.DROPOUT, probability=probability)
    for kind, _ in foreign.loaded(foreign.PERMUTATIONS):
        attempt(_learn_module, kind, rules.PERMUTATION)
    for kind, (code, required) in foreign.loaded(foreign.ACTIVATIONS):
        attempt(_learn_module, kind, rules.ACTIVATION, code=code, required=required)
