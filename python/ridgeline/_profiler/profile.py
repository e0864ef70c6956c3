"""Switches profiles on and off."""

import functools
import inspect
import linecache
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, Self, TypeVar, cast

from ridgeline._profiler import text
from ridgeline._profiler.hooks import hooks
from ridgeline._profiler.native import cupti_paths, native
from ridgeline._profiler.observer import Observer
from ridgeline._profiler.records import LineStats
from ridgeline._profiler.report import Report
from ridgeline._profiler.scope import Scope, file_of
from ridgeline._profiler.steps import Source
from ridgeline._profiler.summary import summarise

Function = TypeVar("Function", bound=Callable[..., Any])

_lock = threading.RLock()
_enabled: list["LineProfile"] = []


def _callers_frame() -> FrameType | None:
    """The one that switches a profile, unless a decorator does."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        if frame.f_code.co_qualname.startswith("LineProfile.__call__"):
            return None
        frame = frame.f_back
    return frame


def _does_more(frame: FrameType) -> bool:
    """Whether the line that switches a profile has other work, as in `with profile: step()`."""
    source = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    return re.match(r"[^#]*[,;:]\s*[^\s#]", source) is not None


def _forget_parent() -> None:
    """A forked worker's lines would reach no report, so it runs at full speed."""
    global _lock
    _lock = threading.RLock()
    for profile in list(_enabled):
        profile._switch_off(None)


os.register_at_fork(after_in_child=_forget_parent)


class LineProfile:
    """Host, GPU and backward time per line, layer and step. Also a context manager and a decorator.

    It follows your own files, and charges installed packages to the line that calls them.
    `include` adds modules or their names, files, folders, functions and classes.

    It leaves out the first `skip` steps, and stops after `steps` more. Once an optimiser has been
    built, a step ends with its `step`. Otherwise it ends when the outermost model returns.
    """

    def __init__(self, include: object = None, *, skip: int = 0, steps: int | None = None) -> None:
        self._observer = Observer(Scope(include), skip, steps, self._end_steps)
        self._after_last_step: Callable[[], None] = lambda: None
        self._is_wanted = False
        """From `enable` to `disable`, even once the steps are over."""
        self._sections = 0
        self._outlasts_sections = False

    def enable(self) -> None:
        """Starts, or goes on adding to the totals. A second call does nothing."""
        self._switch_on(_callers_frame())

    def disable(self) -> None:
        """Stops, without waiting for the GPU. A second call does nothing."""
        self._switch_off(_callers_frame())

    def step(self) -> None:
        """Ends a step. From the first call on, nothing else does."""
        with _lock:
            steps = self._observer.steps
            steps.end(Source.USER)
            if steps.is_over:
                self._end_steps()
            elif self._is_wanted and self not in _enabled:  # a model's calls had used them up
                if steps.skip == 0:
                    self._observer.warnings.append(
                        "Part of the first step is missing: until profile.step() was called, the"
                        " model's calls counted as steps. Pass skip=1"
                    )
                self._switch_on(None)

    def __enter__(self) -> Self:
        with _lock:
            if self._sections == 0:
                self._outlasts_sections = self._is_wanted
            self.enable()
            self._sections += 1
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            self._sections -= 1
            if self._sections == 0 and not self._outlasts_sections:
                self.disable()

    def __call__(self, function: Function) -> Function:
        """Profiles each call of `function`. A generator or coroutine lasts until it ends."""
        if isinstance(function, (staticmethod, classmethod)):
            return cast(Function, type(function)(self(function.__func__)))
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"a LineProfile decorates functions, got {function!r}")
        if inspect.isasyncgenfunction(function):
            raise TypeError("a LineProfile cannot decorate an asynchronous generator: use `with`")
        self._observer.scope.add_definition(function)

        def call(*args: Any, **kwargs: Any) -> Any:
            if "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling():
                return function(*args, **kwargs)  # which is about to lose its lines
            with self:
                return function(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            with self:
                return (yield from function(*args, **kwargs))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        wrapper = generator if inspect.isgeneratorfunction(function) else call
        wrapper = coroutine if inspect.iscoroutinefunction(function) else wrapper
        return cast(Function, functools.wraps(function)(wrapper))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a LineProfile cannot be copied or pickled, but its report() can")

    def report(self) -> Report:
        """Waits for the GPU. This and all that reads raise `RuntimeError` while it is enabled."""
        return summarise(self._observer)

    def stats(self) -> list[LineStats]:
        """The lines that ran, by file and then by number."""
        return self.report().lines

    def dump_string(self) -> str:
        """The findings, the layers, the source and the hottest lines. Empty if nothing ran."""
        return self.report().dump_string()

    def dump(self) -> None:
        text.show(self.dump_string(), sys.stdout)

    def save_json(self, path: str | os.PathLike[str]) -> Path:
        """Returns the path, which has the rank in its name in a job of several processes."""
        return self.report().save_json(path)

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Returns the path, as `save_json` does."""
        return self.report().save_html(path)

    def _end_steps(self) -> None:
        with _lock:
            self._stop(None)
        self._after_last_step()

    def _switch_on(self, caller: FrameType | None) -> None:
        observer = self._observer
        with _lock:
            self._is_wanted = True
            if observer.steps.is_over:
                return
            if self in _enabled:
                hooks.join_thread()
                return
            joins = caller is not None and _does_more(caller)
            observer.look_for_pytorch()
            native.enable(observer.tracer, observer, cupti_paths())
            _enabled.append(self)
            try:
                hooks.install()
            except BaseException:
                self._switch_off(None)
                raise
            if joins:
                native.join(observer.tracer, caller)

    def _switch_off(self, caller: FrameType | None) -> None:
        with _lock:
            self._is_wanted = False
            self._stop(caller)

    def _stop(self, caller: FrameType | None) -> None:
        observer = self._observer
        if self not in _enabled:
            return
        if hooks.was_displaced():
            native.lose_thread(observer.tracer)
            observer.warnings.append(
                "Lines are missing: a debugger or an overflow of the stack ended the tracing"
            )
        observer.stop()
        _enabled.remove(self)
        if caller is not None and not _does_more(caller):
            observer.hidden.add((file_of(caller.f_code), caller.f_lineno))
        if not _enabled:
            hooks.remove()
        native.disable(observer.tracer)
