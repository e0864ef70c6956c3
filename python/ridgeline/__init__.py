"""Fused instance, batch, group and weight norm at memory speed, and 2:4 sparse linear layers.

Importing this package loads no framework: each name below does so on first use.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["accelerate", "compat", "explain", "functional", "nn", "restore", "sparse"]

if TYPE_CHECKING:
    from ridgeline import compat, functional, nn, sparse
    from ridgeline._accelerate import accelerate, explain, restore


def __getattr__(name: str) -> object:
    if name in ("compat", "functional", "nn", "sparse"):
        return importlib.import_module(f"ridgeline.{name}")
    if name in __all__:
        return getattr(importlib.import_module("ridgeline._accelerate"), name)
    raise AttributeError(f"module 'ridgeline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
