"""Runs a `forward` on stand-ins, where it can change nothing, and notes all that it reads.

The code is the original's, but its globals, its closure and its `self` are ours. They hand out
plain settings, stand-ins for tensors and for PyTorch's functions, and copies of other functions,
confined in the same way. So what it returns holds for as long as those reads give the same.
"""

import builtins
import dis
import inspect
import math
from types import CellType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ridgeline._accelerate import algebra, stock, symbols
from ridgeline._accelerate.rules import Guard
from ridgeline._accelerate.symbols import UntraceableError, Value
from ridgeline._torch import internals

MISSING = object()

_CONSTANTS = (bool, int, float, str, NoneType, torch.dtype)
_BUILTINS = "abs all any bool float int len list max min range reversed tuple"
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"}


class TensorKind(NamedTuple):
    """What a trace has relied on of a parameter or a buffer."""

    dtype: torch.dtype
    shape: tuple[int, ...]


Read = tuple[str, Any]
"""The name of a module's attribute, and its value or `TensorKind`."""


def stored(module: nn.Module, name: str) -> Any:
    """What `getattr` would give, if that runs no code. Otherwise `MISSING`."""
    if not hasattr(type(module), name):
        tables = (
            internals.parameters(module),
            internals.buffers(module),
            internals.children(module),
        )
        for table in (vars(module), *tables):
            if name in table:
                return table[name]
    return MISSING


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_constant, value))
    return type(value) in _CONSTANTS


def _text(value: Any) -> str:
    if not _is_constant(value):
        raise UntraceableError("formats a tensor")
    return str(value)


class _Attributes:
    """Stands in for an object, each of whose attributes comes from `read(name)`."""

    def __init__(self, read: Any) -> None:
        object.__setattr__(self, "read", read)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "read")(name)

    def __bool__(self) -> NoReturn:
        raise UntraceableError("tests a module")


class _Globals(dict[str, Any]):
    def __init__(self, read: Any) -> None:
        super().__init__(__builtins__={})
        self.read = read

    def __missing__(self, name: str) -> Any:
        return self.read(name)


class Tracer:
    def __init__(self, module: nn.Module, autocast_device: str | None) -> None:
        self.module, self.setting = module, symbols.Setting(autocast_device)
        self.guards: list[Guard] = []
        self.reads: dict[str, Any] = {}
        self.stand_in = _Attributes(self._read_own)

    def run(self, dtype: torch.dtype, rank: int) -> Value:
        """Raises UntraceableError. The guards and reads then say for how long that holds."""
        input = Value(algebra.INPUT, dtype, self.setting, tuple(range(rank)))
        try:
            result = self._read_class("forward")(input)
        except UntraceableError:
            raise
        except Exception as error:
            raise UntraceableError(f"cannot be followed with one input: {error}") from None
        if not isinstance(result, Value):
            raise UntraceableError("does not return one tensor")
        return result

    def _read_own(self, name: str) -> Any:
        if hasattr(type(self.module), name):
            if name in vars(self.module):
                raise UntraceableError(f"reads {name}, which hides its class's")
            return self._read_class(name)
        value = stored(self.module, name)
        if type(value) in (Tensor, nn.Parameter):
            self.reads[name] = TensorKind(value.dtype, tuple(value.shape))
            if value.dim() > 0:  # otherwise it would promote as a number does
                return Value(
                    algebra.parameter(name), value.dtype, self.setting, None, value.shape[:]
                )
        elif _is_constant(value) or (type(value) is list and _is_constant(tuple(value))):
            self.reads[name] = value[:] if type(value) is list else value
            return tuple(value) if type(value) is list else value  # a write must not pass unseen
        elif value is not MISSING:  # FSDP's parameters are plain only during a call
            self.reads[name] = MISSING
        raise UntraceableError(f"reads {name}, which is no plain setting, parameter or buffer")

    def _read_class(self, name: str) -> Any:
        kind = type(self.module)
        self.guards.append((None, name, getattr(kind, name)))
        return self._bound(name, inspect.getattr_static(kind, name))

    def _read_base(self, base: Any, name: str) -> Any:
        self.guards.append((base, name, getattr(base, name)))
        return self._bound(name, getattr(base, name))

    def _bound(self, name: str, value: Any) -> Any:
        if isinstance(value, staticmethod):
            return self._confined(name, value.__func__)
        confined = self._confined(name, value)
        return MethodType(confined, self.stand_in) if isinstance(value, FunctionType) else confined

    def _read_from(self, owner: Any, name: str) -> Any:
        """Of a Python module, or of a class."""
        if (stand_in := symbols.FUNCTIONS.get((owner, name))) is not None:
            try:
                self.guards += stock.function_guards(owner, name)
            except stock.ObstacleError:
                self.guards.append((owner, name, getattr(owner, name)))
                raise UntraceableError(f"calls {name}, which has been replaced") from None
            return stand_in
        value = (
            vars(owner).get(name, MISSING)
            if isinstance(owner, ModuleType)
            else getattr(owner, name)
        )
        if value is not MISSING:
            self.guards.append((owner, name, value))
        return value if owner is math else self._confined(name, value)

    def _confined(self, name: str, value: Any) -> Any:
        if _is_constant(value):
            return value
        if isinstance(value, (ModuleType, type)):
            return _Attributes(lambda attribute: self._read_from(value, attribute))
        for owner, own_name in symbols.FUNCTIONS:
            if getattr(owner, own_name) is value:
                return self._read_from(owner, own_name)
        if isinstance(value, FunctionType):
            return self._copy(value)
        raise UntraceableError(f"uses {name}")

    def _copy(self, function: FunctionType) -> FunctionType:
        code, name = function.__code__, function.__name__
        parts = ("__code__", "__defaults__", "__kwdefaults__")
        self.guards += [(function, part, getattr(function, part)) for part in parts]
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        steps = list(dis.get_instructions(code))
        writes = any(
            step.opname in _WRITES
            or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
            for step in steps
        )
        # A handler could catch our refusals.
        if writes or code.co_exceptiontable or not _is_constant(defaults):
            raise UntraceableError(f"does more than compute a result, in {name}")

        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self.guards += [(cell, "cell_contents", cell.cell_contents) for cell in cells.values()]
        closure = tuple(
            CellType(self._confined(n, cell.cell_contents)) for n, cell in cells.items()
        )
        scope = _Globals(lambda variable: self._read_global(function, cells, variable))
        copy = FunctionType(code, scope, name, function.__defaults__, closure)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _read_global(self, function: FunctionType, cells: dict[str, CellType], name: str) -> Any:
        if name in function.__globals__:
            file = _File()
            file.__dict__ = function.__globals__
            return self._read_from(file, name)
        if name == "super":
            base = super(cells["__class__"].cell_contents, type(self.module))
            return lambda: _Attributes(lambda attribute: self._read_base(base, attribute))
        if name == "str":
            return _text
        if name not in _BUILTINS.split():
            raise UntraceableError(f"uses {name}")
        return getattr(builtins, name)


class _File:
    """A function's globals as attributes, which is what guards watch."""
