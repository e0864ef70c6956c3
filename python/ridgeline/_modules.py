"""Quick lookups in a module, for code that runs at every call of every layer."""

from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

import ridgeline._torch  # noqa: F401  (it loads the libraries that the binding links to)
from ridgeline._library import load_module

_native = load_module("torch", "ridgeline.modules")

is_bare = _native.is_bare
"""True proves that a call would run only the given `forward`. The compiler cannot trace it."""


def attributes(module: nn.Module, *names: str) -> Any:
    """As `getattr` for each name, but quicker for parameters and buffers."""
    if is_dynamo_compiling():
        return [getattr(module, name) for name in names]
    return _native.attributes(module, *names)
