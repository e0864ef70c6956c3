"""Puts recompiled methods on a module. They are instance attributes, so its class is untouched."""

import functools
import inspect
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from ridgeline._accelerate.known import OPEN_FORWARD, learn_foreign_layers
from ridgeline._accelerate.source import recompile
from ridgeline._weight_norm.batching import call_in_scope

SCOPE = "_call_impl"
_INSTALLED = "_ridgeline_methods"


def reachable_methods(kind: type) -> list[str]:
    """`forward`, and the methods that it may call on the same module."""
    names = ["forward"]
    for name in names:
        function = inspect.getattr_static(kind, name)
        if isinstance(function, FunctionType):
            names += [
                other
                for other in getattr(
                    inspect.unwrap(function), "__code__", function.__code__
                ).co_names
                if isinstance(inspect.getattr_static(kind, other, None), FunctionType)
                and not hasattr(nn.Module, other)
                and other not in names
            ]
    return names


def _copies_itself(module: nn.Module) -> bool:
    """Its own way of copying could leave our methods bound to the original."""
    kind = type(module)
    if "__getstate__" in vars(kind) and kind.__name__.startswith("Parametrized"):
        kind = kind.__bases__[0]  # PyTorch's own, which is safe
    names = ("__getstate__", "__reduce__", "__copy__", "__deepcopy__")
    return any(getattr(kind, name, None) is not getattr(nn.Module, name, None) for name in names)


def obstacle(module: nn.Module) -> str | None:
    """Why nothing is fused in this module's own code."""
    if set(installed_methods(module)) - {SCOPE}:
        return None
    if _copies_itself(module):
        return f"{type(module).__name__} has its own way of being copied or pickled"
    name = f"{type(module).__name__}.forward"
    function = inspect.getattr_static(type(module), "forward")
    if "forward" in vars(module) or not isinstance(function, FunctionType):
        return f"{name} has been replaced"
    recompiled = recompile(function, "forward")
    return f"{name} {recompiled if isinstance(recompiled, str) else 'was not accelerated'}"


def installed_methods(module: nn.Module) -> list[str]:
    """Those that nothing has overwritten since."""
    own = vars(module)
    return [name for name, method in own.get(_INSTALLED, {}).items() if own.get(name) is method]


def install(module: nn.Module, names: Iterable[str] | None = None) -> None:
    """By default, the methods that `forward` reaches. SCOPE batches the module's weight norms."""
    if _copies_itself(module):
        return
    own = vars(module)
    methods = {}
    for name in reachable_methods(type(module)) if names is None else names:
        function = inspect.getattr_static(type(module), name, None)
        if name in own or not isinstance(function, FunctionType):
            continue
        if name == SCOPE:
            methods[name] = MethodType(call_in_scope, module)
            continue
        recompiled = recompile(function, name)
        if not isinstance(recompiled, str):
            methods[name] = MethodType(recompiled.closed, module)
            if name == "forward":
                own[OPEN_FORWARD] = methods[name], recompiled.opened
    if methods:
        own.update(methods)
        own[_INSTALLED] = own.get(_INSTALLED, {}) | methods
        # A copy of `__dict__` would leave the methods bound to this module.
        own["__reduce_ex__"] = functools.partial(_reduce, module)
        own["_replicate_for_data_parallel"] = functools.partial(_replicate, module)


def _our_attributes(module: nn.Module) -> list[str]:
    extras = [_INSTALLED, OPEN_FORWARD, "__reduce_ex__", "_replicate_for_data_parallel"]
    return installed_methods(module) + extras if _INSTALLED in vars(module) else []


def uninstall(module: nn.Module, only: str | None = None) -> None:
    kept = [name for name in installed_methods(module) if only not in (None, name)]
    for name in _our_attributes(module):
        vars(module).pop(name, None)
    install(module, kept)


def _replicate(module: nn.Module) -> nn.Module:
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    uninstall(replica)
    install(replica, installed_methods(module))
    return replica


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickles and copies hold the plain module, and the names of the methods to recompile."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    create, arguments, *rest = reduced
    if rest and isinstance(rest[0], dict):
        ours = _our_attributes(module)
        rest[0] = {name: value for name, value in rest[0].items() if name not in ours}
    return rebuild, (create, arguments, installed_methods(module)), *rest


def rebuild(create: Callable[..., nn.Module], arguments: Any, names: list[str]) -> nn.Module:
    """Pickles name this function, so it must keep its name and place."""
    module = create(*arguments)
    learn_foreign_layers()
    install(module, names)
    return module
