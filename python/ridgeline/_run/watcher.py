"""Finds each outermost model at its first call.

A global hook or a patched `Module.__call__` would rule out every fusion. But each call first reads
an attribute that `Module.compile` sets, and that is None on the class. We put a descriptor there.
A module that has been seen gets a None of its own, which hides the descriptor, and which PyTorch
leaves out of copies and pickles.
"""

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

import ridgeline
from ridgeline._run.options import Options
from ridgeline._torch import internals, saving

if TYPE_CHECKING:
    from ridgeline._run.models import Accelerator

_CALL = nn.Module.__call__.__code__


def _is_model(module: nn.Module) -> bool:
    """Losses and transforms have no parts, and programs often build them anew in each step."""
    own = vars(module)
    return bool(own.get(internals.CHILDREN) or own.get(internals.PARAMETERS))


def _is_tracing(frame: FrameType) -> bool:
    caller = frame.f_back.f_globals.get("__name__", "") if frame.f_back else ""
    by_fx = caller.startswith("torch.fx.")
    return by_fx or is_compiling() or internals.is_tracing() or internals.in_compiled_code()


def _outermost_owner(module: nn.Module, frame: FrameType | None) -> nn.Module:
    """A program may enter its model by another method, such as `generate` or `training_step`."""
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            is_built = issubclass(type(owner), nn.Module) and internals.CHILDREN in vars(owner)
            if is_built and any(part is module for part in owner.modules()):  # type: ignore[union-attr]
                module = owner  # type: ignore[assignment]
        frame = frame.f_back
    return module


def _living_models() -> list[nn.Module]:
    found = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    parts = {id(part) for each in found for part in vars(each).get(internals.CHILDREN, {}).values()}
    return [each for each in found if id(each) not in parts and _is_model(each)]


class _Watcher:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._lock = threading.RLock()
        self._compiled_code: weakref.WeakSet[Any] = weakref.WeakSet()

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

    def _meet_called(self, module: nn.Module, frame: FrameType) -> None:
        if not _is_model(module):
            vars(module)[internals.COMPILED_CALL] = None
            return
        with self._lock:
            owner = _outermost_owner(module, frame.f_back)
            if owner is not module and self._accelerator.knows(owner):  # it has gained a part
                self._accelerator.add_part(module)
            else:
                self._accelerator.add(owner, called=module)

    def _meet(self, found: Iterable[nn.Module]) -> None:
        with self._lock:
            for model in found:
                if not self._accelerator.knows(model):
                    self._accelerator.add(model)

    def _before_compiling(self, function: Any) -> None:
        """The compiler reads a model's `forward` without calling the model."""
        if isinstance(owner := getattr(function, "__self__", None), nn.Module):
            self._meet([owner])
        elif (code := getattr(function, "__code__", function)) not in self._compiled_code:
            self._compiled_code.add(code)  # some of PyTorch's ops compile a function at each call
            self._meet(_living_models())

    def watching_compile(self, compile: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile)
        def compile_and_watch(model: Any = None, **settings: Any) -> Any:
            compiled = compile(model, **settings)
            if model is None or isinstance(compiled, (nn.Module, type)) or compiled is model:
                return compiled
            waiting = [model]

            @functools.wraps(compiled)
            def call(*args: Any, **kwargs: Any) -> Any:
                if not internals.in_compiled_code() and waiting:
                    self._before_compiling(waiting.pop())
                return compiled(*args, **kwargs)

            return call

        return compile_and_watch


def _exporting_plain(export: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(export)
    def export_plain(mod: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(mod, nn.Module):
            ridgeline.restore(mod)
            for module in mod.modules():
                saving.await_next_call(module)
        return export(mod, *args, **kwargs)

    return export_plain


def watch(options: Options) -> None:
    watcher = _Watcher(options)
    saving.is_plain = True
    setattr(nn.Module, internals.COMPILED_CALL, watcher)
    torch.compile = watcher.watching_compile(torch.compile)
    torch.export.export = _exporting_plain(torch.export.export)
