"""Finds each outermost model at its first call.

A global hook or a patched `Module.__call__` would rule out every fusion. But each call first reads
an attribute that `Module.compile` sets, and that is None on the class. We put a descriptor there.
A module that has been seen gets a None of its own, which hides the descriptor, and which PyTorch
leaves out of copies and pickles.
"""

import contextlib
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ridgeline._run import summary
from ridgeline._run.options import Options
from ridgeline._torch import internals, saving

if TYPE_CHECKING:
    from ridgeline._run.models import Accelerator

_CALL = nn.Module.__call__.__code__


def _is_model(module: nn.Module) -> bool:
    """Losses and transforms have no parts, and programs often build them anew in each step."""
    own = vars(module)
    has_parts = bool(own.get(internals.CHILDREN) or own.get(internals.PARAMETERS))
    return has_parts and not internals.is_scripted(module)


def _overlook(module: nn.Module) -> None:
    """With its parts. It calls none of the module's methods, which have just raised."""
    vars(module).setdefault(internals.COMPILED_CALL, None)
    for _, part in vars(module).get(internals.CHILDREN, {}).items():
        if part is not None and internals.COMPILED_CALL not in vars(part):
            _overlook(part)


def _is_tracing(frame: FrameType) -> bool:
    caller = frame.f_back.f_globals.get("__name__", "") if frame.f_back else ""
    by_fx = caller.startswith("torch.fx.")
    return by_fx or is_compiling() or internals.is_tracing() or internals.in_compiled_code()


def _self_of(frame: FrameType) -> Any:
    variables = frame.f_locals
    owner = variables.get("self")
    # Before Python 3.13 this is a copy, which would keep what the method later deletes.
    is_in_use = frame.f_trace is not None or {"locals", "vars"} & set(frame.f_code.co_names)
    if type(variables) is dict and not is_in_use:
        variables.clear()
    return owner


def _outermost_owner(module: nn.Module, frame: FrameType | None) -> nn.Module:
    """A program may enter its model by another method, such as `generate` or `training_step`."""
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = _self_of(frame)
            is_built = issubclass(type(owner), nn.Module) and internals.CHILDREN in vars(owner)
            if is_built and any(part is module for part in nn.Module.modules(owner)):
                module = owner
        frame = frame.f_back
    return module


def _living_models() -> list[nn.Module]:
    found = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    tables = (vars(each).get(internals.CHILDREN, {}) for each in found)
    parts = {id(part) for table in tables for _, part in table.items()}
    return [each for each in found if id(each) not in parts and _is_model(each)]


class _Watcher:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._lock = threading.RLock()
        self._compiled_code: weakref.WeakSet[Any] = weakref.WeakSet()
        self._wrapped: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def _accelerator(self) -> "Accelerator":
        # Not sooner: it may be Ridgeline's own import that brought PyTorch in.
        from ridgeline._run.models import Accelerator

        return Accelerator(self._options)

    def __get__(self, module: nn.Module | None, kind: type) -> Any:
        if module is None or is_dynamo_compiling():
            return None
        if (frame := sys._getframe(1)).f_code is _CALL and not _is_tracing(frame):
            self._meet_called(module, frame)
        return vars(module).get(internals.COMPILED_CALL)

    @contextlib.contextmanager
    def _meeting(self, module: nn.Module) -> Iterator[None]:
        """Whatever goes wrong, the program goes on, and this module is not met again."""
        try:
            with self._lock:
                yield
        except Exception as error:
            summary.note(type(module).__name__, 0, repr(error))
            _overlook(module)

    def _meet_called(self, module: nn.Module, frame: FrameType) -> None:
        with self._meeting(module):
            if internals.COMPILED_CALL in vars(module):  # another thread was first
                return
            if not _is_model(module) or self._accelerator.is_throwaway(module):
                vars(module)[internals.COMPILED_CALL] = None
                return
            owner = _outermost_owner(module, frame.f_back)
            if owner is not module and self._accelerator.knows(owner):  # it has gained a part
                self._accelerator.add_part(module)
            else:
                self._accelerator.add(owner, called=module)

    def _before_compiling(self, function: Any) -> None:
        """The compiler reads a model's `forward` without calling the model."""
        code = getattr(function, "__code__", type(function))
        if isinstance(owner := getattr(function, "__self__", None), nn.Module):
            found = [owner]
        else:  # some of PyTorch's ops compile the same function at each call
            found = [] if code in self._compiled_code else _living_models()
            self._compiled_code.add(code)
        for model in found:
            with self._meeting(model):
                if not self._accelerator.knows(model):
                    self._accelerator.add(model)

    def watching_compile(self, compile: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile)
        def compile_and_watch(model: Any = None, **settings: Any) -> Any:
            if type(model) is FunctionType:  # the compiler must recognise what it has made
                model = self._wrapped.get(model, model)
            compiled = compile(model, **settings)
            if model is None or isinstance(compiled, (nn.Module, type)) or compiled is model:
                return compiled
            waiting = [model]

            @functools.wraps(compiled, updated=())
            def call(*args: Any, **kwargs: Any) -> Any:
                if not internals.in_compiled_code() and waiting:
                    self._before_compiling(waiting.pop())
                return compiled(*args, **kwargs)

            # With the private attributes, the compiler would take this for its own wrapper.
            vars(call).update(item for item in vars(compiled).items() if item[0][0] != "_")
            self._wrapped[call] = compiled
            return call

        return compile_and_watch


def watch(options: Options) -> None:
    watcher = _Watcher(options)
    saving.is_plain = True
    setattr(nn.Module, internals.COMPILED_CALL, watcher)
    internals.hide_from_torchscript(internals.COMPILED_CALL)
    torch.compile = watcher.watching_compile(torch.compile)
