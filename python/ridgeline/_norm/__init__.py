"""The norms for PyTorch: the routes between `ridgeline.functional` and the compiled ops."""

import ridgeline._torch  # noqa: F401  (first, for its message when PyTorch is missing)
