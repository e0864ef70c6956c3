"""Loads the PyTorch binding."""

from typing import Any

from ridgeline._library import library_path, load_module

try:
    import torch
except ModuleNotFoundError as missing:
    raise ImportError(
        "This part of Ridgeline needs PyTorch: pip install 'ridgeline[torch]'"
    ) from missing

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 10):
    raise ImportError(f"Ridgeline needs PyTorch 2.10 or later, found {torch.__version__}")
torch.ops.load_library(str(library_path("torch")))

ops = torch.ops.ridgeline
library = torch.library.Library("ridgeline", "FRAGMENT")

native: Any
"""The call path in C++, or None if this PyTorch lacks a name that it needs. Python then serves."""
try:
    native = load_module("torch", "ridgeline.eager")
except AttributeError:
    native = None

if native is not None and torch.distributed.is_available():
    from ridgeline._torch import collectives, internals

    native.watch_process_groups(internals.process_groups(), collectives.reserved_multiprocessors)
