"""Decides whose lines a profile follows."""

import functools
import importlib.util
import inspect
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, ModuleType

_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])


def file_of(code: CodeType) -> str:
    name = code.co_filename
    return name if name.startswith("<") else os.path.abspath(name)


@functools.lru_cache(maxsize=4096)
def _resolved(file: str) -> Path:
    return Path(file).resolve()


@functools.lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    if any(part in ("site-packages", "dist-packages") for part in Path(file).parts):
        return True
    return any(map(_resolved(file).is_relative_to, _NOT_THE_USERS))


def is_compiled(code: CodeType) -> bool:
    """Dynamo gives the code that it generates the file and lines of the user's."""
    if "torch_dynamo_resume_in" in code.co_name:
        return True
    return code in getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())


def _was_typed_in(frame: FrameType) -> bool:
    """Of code without a file: a notebook's or a prompt's, and not what a library generates."""
    names, code = frame.f_globals, frame.f_code
    if names.get("__name__") != "__main__" or code.co_qualname.startswith("__create_fn__"):
        return False
    at_a_prompt = "__file__" not in names and "get_ipython" not in names
    return at_a_prompt or bool(linecache.getlines(code.co_filename))


class Scope:
    def __init__(self, include: object = None) -> None:
        self._modules: set[str] = set()
        self._paths: set[Path] = set()
        self._definitions: set[tuple[str, str]] = set()
        many = isinstance(include, Iterable) and not isinstance(include, (str, bytes, type))
        for item in include if many else [] if include is None else [include]:  # type: ignore[attr-defined]
            self.add(item)

    def add(self, item: object) -> None:
        if isinstance(item, ModuleType):
            self._modules.add(item.__name__)
        elif isinstance(item, str) and _names_a_package(item):
            self._modules.add(item)
        elif isinstance(item, (str, os.PathLike)):
            if not os.path.exists(item):
                raise ValueError(f"include: {os.fspath(item)!r} is no package, file or folder")
            self._paths.add(Path(item).resolve())
        elif not self.add_definition(item):
            raise TypeError(
                "include takes packages, paths, and Python functions or classes;"
                f" got {type(item).__name__}"
            )

    def add_definition(self, item: object) -> bool:
        """By name, which covers what is nested in it, and what `accelerate` recompiles from it."""
        if isinstance(item, type):
            self._definitions.add((item.__module__, item.__qualname__))
            return True
        function = inspect.unwrap(item) if callable(item) else None
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            return False
        module = function.__globals__.get("__name__", "")  # type: ignore[union-attr]
        self._definitions.add((module, function.__code__.co_qualname))
        return True

    def follows(self, frame: FrameType, module: str) -> bool:
        code = frame.f_code
        if is_compiled(code) or module.startswith("torch._inductor.runtime"):
            return False
        if any(_within(module, other) for other in self._modules):
            return True
        if any(module == m and _within(code.co_qualname, name) for m, name in self._definitions):
            return True
        file = file_of(code)
        if file.startswith("<"):
            return _was_typed_in(frame)
        return not _is_installed(file) or any(map(_resolved(file).is_relative_to, self._paths))


def _within(name: str, outer: str) -> bool:
    return name == outer or name.startswith(f"{outer}.")


def _names_a_package(name: str) -> bool:
    """Without importing it, which the profiled program may want to do in its own way."""
    parts = name.split(".")
    if not all(part.isidentifier() for part in parts) or os.path.isfile(name):
        return False
    return parts[0] in sys.modules or importlib.util.find_spec(parts[0]) is not None
