"""The workloads of `ridgeline bench`, and how they are timed."""

import ridgeline._torch  # noqa: F401  (first, for its message when PyTorch is missing)
