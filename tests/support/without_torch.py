"""Importing this makes PyTorch look uninstalled, for bindings that must not need it."""

import sys
from importlib.machinery import PathFinder

import pytest


class _Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name == "torch" else super().find_spec(name, path, target)


if "torch" in sys.modules:
    raise pytest.UsageError("run tests/jax and tests/tensorflow apart from tests/python")
sys.meta_path[sys.meta_path.index(PathFinder)] = _Finder
