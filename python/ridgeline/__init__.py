"""Fused norms at memory speed, 2:4 sparse linear layers, and a line profiler.

Importing this package loads no framework: each name below does so on first use.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["accelerate", "compat", "explain", "functional", "nn", "profiler", "restore", "sparse"]
# Not in `__all__`, or a star import would need every framework.
_OTHER_FRAMEWORKS = ("flax", "jax", "tensorflow", "transformers")

if TYPE_CHECKING:
    from ridgeline import compat, functional, nn, profiler, sparse
    from ridgeline._accelerate import accelerate, explain, restore


def __getattr__(name: str) -> object:
    if name in ("compat", "functional", "nn", "profiler", "sparse", *_OTHER_FRAMEWORKS):
        return importlib.import_module(f"ridgeline.{name}")
    if name in __all__:
        return getattr(importlib.import_module("ridgeline._accelerate"), name)
    raise AttributeError(f"module 'ridgeline' has no attribute {name!r}")


def load_ipython_extension(shell: object) -> None:
    """`%load_ext ridgeline` adds the cell magic `%%ridgeline`."""
    importlib.import_module("ridgeline._profiler.magic").register(shell)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
