"""Loads the PyTorch binding, and holds what all its ops share."""

from typing import NoReturn

from ridgeline._library import library_path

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


def is_transforming() -> bool:
    """Whether torch.func or forward-mode autograd is at work. Both need plain ops."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def raise_clearly(error: RuntimeError) -> NoReturn:
    """Gives the dispatcher's and the binding's errors the types that callers catch."""
    message = str(error)
    if message.startswith("ridgeline: out of memory"):
        raise torch.OutOfMemoryError(message) from None
    if "Expected a value of type" in message:
        raise TypeError(message.splitlines()[0]) from None
    raise error
