"""Weight norm for PyTorch: the routes to the compiled ops, and the layers that use them."""

import ridgeline._torch  # noqa: F401  (first, for its message when PyTorch is missing)
