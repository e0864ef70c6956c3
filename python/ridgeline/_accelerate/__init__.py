"""`accelerate`, `explain` and `restore`. docs/architecture.md describes the parts."""

import ridgeline._torch  # noqa: F401  (first, for its message when PyTorch is missing)
from ridgeline._accelerate.model import accelerate, restore
from ridgeline._accelerate.report import explain

__all__ = ["accelerate", "explain", "restore"]
