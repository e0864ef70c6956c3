"""2:4 sparse matrices for PyTorch: products, the layer, pruning and checkpoints."""

import ridgeline._torch  # noqa: F401  (first, for its message when PyTorch is missing)
