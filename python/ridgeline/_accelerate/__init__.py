"""`accelerate`, `explain` and `restore`.

Norms are swapped by changing their class (`swap`). Fusion lives in their parents: a parent's
`forward` is recompiled from its source (`source`, `rewrite`) so that a norm's or a convolution's
result can stay unevaluated (`deferred`, `pending`) until the next operation on it is known. Control
flow stays as written, and every call checks afresh what the children are and whether anything
observes them.
"""

import ridgeline._torch  # noqa: F401  (first, for its message when PyTorch is missing)
from ridgeline._accelerate.model import accelerate, restore
from ridgeline._accelerate.report import explain

__all__ = ["accelerate", "explain", "restore"]
