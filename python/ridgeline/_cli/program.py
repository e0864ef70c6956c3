"""Lets a program take this process over, as if `python` had started it."""

import builtins
import functools
import importlib.machinery
import os
import pkgutil
import runpy
import shutil
import sys
from collections.abc import Callable
from types import ModuleType, TracebackType
from typing import Any

from ridgeline._cli import UsageError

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


def checked(program: list[str], module: bool) -> list[str]:
    """Without a leading `--`. It then starts with a module, a file or a command on the path."""
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise UsageError("name a script or a command, or a module after -m")
    if not (module or os.path.exists(program[0]) or shutil.which(program[0])):
        raise UsageError(f"there is no file {program[0]}, and no such command")
    return program


def _find_command(name: str) -> str:
    path = shutil.which(name) or name
    # Where Python's path is long, pip's scripts name it in their second line.
    with open(path, "rb") as file:
        head = file.readline(4096) + file.readline(4096)
    if not head.startswith(b"#!") or b"python" not in head:
        raise UsageError(
            f"{path} is not a Python script. Name the script itself, or a module after -m"
        )
    return path


def prepare(program: list[str], module: bool) -> Callable[[], None]:
    """Sets `sys` up for a script, a command on the path or a module. Returns what starts it."""
    program = checked(program, module)
    if not module and not os.path.exists(program[0]):
        program = [_find_command(program[0]), *program[1:]]
    name, main = program[0], ModuleType("__main__")
    start: Callable[[], None]
    if module:
        folder, start = os.getcwd(), functools.partial(_run_module, name)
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


def execute(start: Callable[[], None]) -> None:
    """An error is shown, and ends the process, as it would without us."""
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
