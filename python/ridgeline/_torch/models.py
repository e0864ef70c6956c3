"""What the functions that take a whole model share."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any, TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def check_model(function: str, model: object, argument: str = "model") -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: {argument} must be a torch.nn.Module, got {type(model).__name__}"
        )


def excluded_modules(function: str, model: nn.Module, names: Iterable[str]) -> set[nn.Module]:
    by_name = dict(model.named_modules(remove_duplicate=False))
    modules: set[nn.Module] = set()
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"{function}: exclude must hold names, got {type(name).__name__}")
        if name not in by_name:
            raise ValueError(f"{function}: exclude must name modules of the model, got {name!r}")
        modules.update(by_name[name].modules())
    return modules


@contextlib.contextmanager
def with_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an instance attribute for a while, past any `__setattr__`."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def is_replaced(module: nn.Module, name: str = "forward") -> bool:
    """Whether the instance hides its class's method. Removed offload hooks leave that very one."""
    own = vars(module).get(name)
    return name in vars(module) and not (
        isinstance(own, MethodType)
        and own.__self__ is module
        and own.__func__ is getattr(type(module), name, None)
    )


def place_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(function).__name__


def is_pytorchs(function: Any, name: str) -> bool:
    """Whether it is PyTorch's own code of that name, and no one's patch."""
    if not isinstance(function, FunctionType):
        built_in = isinstance(function, (BuiltinFunctionType, MethodDescriptorType))
        return built_in and function.__name__ == name
    package, _, file = function.__globals__.get("__name__", "").rpartition(".")
    return (
        package.partition(".")[0] == "torch"
        and function.__name__ == name
        and PurePath(function.__code__.co_filename).stem == file
        and not hasattr(function, "__wrapped__")
    )
