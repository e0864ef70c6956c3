"""Waits for the program to import PyTorch. It may set variables first, or never need it."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ridgeline._run import options, summary


class _AfterImport:
    """A finder that lets the others find a package, and calls `then` once that has been loaded."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._is_asking = name, then, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            self._extend(spec.loader)
        return spec

    def _extend(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
            self._then()

        loader.exec_module = exec_module


def start() -> None:
    if (given := options.inherited()) is None:
        return

    def watch() -> None:
        try:
            importlib.import_module("ridgeline._run.watcher").watch(given)
        except ImportError as error:
            summary.say(str(error))

    summary.open_log(given)
    if "torch" in sys.modules:
        watch()
    else:
        sys.meta_path.insert(0, _AfterImport("torch", watch))
