"""`ridgeline profile`. The program takes this process over, as if `python` had started it."""

import atexit
import builtins
import contextlib
import functools
import importlib.machinery
import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from ridgeline._cli import UsageError
from ridgeline._profiler.command import finish
from ridgeline._profiler.profile import LineProfile

# What `python -m` itself calls. runpy's public functions take `__main__` away again too early.
_run_module: Any = runpy._run_module_as_main  # type: ignore[attr-defined]


def _run_file(path: str, main: ModuleType) -> None:
    machinery = importlib.machinery
    kind = machinery.SourcelessFileLoader if path.endswith(".pyc") else machinery.SourceFileLoader
    loader = kind("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    if isinstance(loader, machinery.SourceFileLoader):
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    else:
        loader.exec_module(main)


def _prepare(program: list[str], module: bool) -> Callable[[], None]:
    name, main = program[0], ModuleType("__main__")
    start: Callable[[], None]
    if module:
        folder, start = os.getcwd(), functools.partial(_run_module, name)
    elif not os.path.exists(name):
        raise UsageError(f"there is no file {name}")
    elif pkgutil.get_importer(name) is not None:  # a folder or a zip file
        folder, start = os.path.abspath(name), functools.partial(_run_module, "__main__", False)
    else:
        folder = os.path.dirname(os.path.realpath(name))
        start = functools.partial(_run_file, os.path.abspath(name), main)
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    sys.argv[:] = ["-m", *program[1:]] if module else program
    sys.path[: 0 if sys.flags.safe_path else 1] = [folder]
    return start


def _programs_part(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    return traceback


def _report_at_the_end(profile: LineProfile, json: Path | None, html: Path | None) -> None:
    process = os.getpid()
    descriptor, encoding = os.dup(1), sys.stdout.encoding  # the program may close or replace it

    def report() -> None:
        if os.getpid() != process:
            return
        profile._switch_off(None)
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()
        with open(descriptor, "w", encoding=encoding, closefd=False) as out:
            finish(profile, json, html, out)

    def restore_default() -> None:
        if signal.getsignal(signal.SIGTERM) is terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def terminate(*_: object) -> None:
        restore_default()
        try:
            report()
        finally:
            signal.raise_signal(signal.SIGTERM)

    # Handlers run last to first, so the program's own, and its threads, are over by then.
    atexit.register(report)
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:  # it is how schedulers stop a job
        signal.signal(signal.SIGTERM, terminate)
        os.register_at_fork(after_in_child=restore_default)


def run(
    program: list[str], module: bool, json: Path | None, html: Path | None, include: list[str]
) -> None:
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise UsageError("name a script, or a module after -m")
    start = _prepare(program, module)
    try:
        profile = LineProfile(include)
    except ValueError as error:
        raise UsageError(error) from None

    _report_at_the_end(profile, json, html)
    profile._switch_on(None)
    try:
        start()
    except SystemExit:
        raise
    except BaseException as error:
        error.with_traceback(_programs_part(error.__traceback__))
        sys.excepthook(type(error), error, error.__traceback__)
        if not isinstance(error, KeyboardInterrupt):
            raise SystemExit(1) from None
        sys.excepthook = lambda *shown: None
        raise  # so that the interpreter ends by the signal
