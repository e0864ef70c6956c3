"""Computes a model's weights together, for the length of one outermost call.

bindings/torch/eager/weight_batch.cpp does the work for each layer: it gathers a batch when the
first of its layers asks, and hands out each weight once, if nothing has changed since.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.compiler import is_dynamo_compiling

from ridgeline._torch import native
from ridgeline._torch.modes import needs_plain_ops
from ridgeline._weight_norm.route import weights

# These bound what one batch holds in memory before its layers have run.
MAX_WEIGHTS = 256
MAX_BYTES = 256 << 20


class Source:
    """Where one layer's v and g are. `parameters` is the dict in which their module keeps them."""

    in_graph: bool | None = None
    """Whether its layer has always run in the model's own graph, and not in a checkpoint."""

    def __init__(self, parameters: dict[str, Any], v_name: str, g_name: str, dim: int) -> None:
        self.parameters, self.v_name, self.g_name, self.dim = parameters, v_name, g_name, dim


class Roster:
    """Pickles of release 0.1.0 name this class and `Source`. What it held is no longer used."""


class Batching:
    """The sources that one call may compute together, in their likely order."""

    def __init__(self, sources: list[Source]) -> None:
        self.max_weights, self.max_bytes = MAX_WEIGHTS, MAX_BYTES
        # A reentrant checkpoint's parameters must not be in the batch's graph as well: the gradient
        # hooks of DistributedDataParallel and its like would run twice.
        self.records_graph = (
            torch.is_grad_enabled() and distributed.is_available() and distributed.is_initialized()
        )
        self.sources = [s for s in sources if s.in_graph] if self.records_graph else sources

    def may_compute(self, like: Tensor) -> bool:
        return not (like.is_meta or needs_plain_ops())

    def compute(self, vs: list[Tensor], gs: list[Tensor], dims: list[int]) -> Sequence[Tensor]:
        try:
            return weights(vs, gs, dims, 0.0, pooled=True)
        except (ValueError, RuntimeError):
            return ()  # one layer's fault is its own to raise, if it is ever used


def batched_weight(source: Source) -> Tensor | None:
    """None if the layer must compute its own."""
    return None if native is None or is_dynamo_compiling() else native.batched_weight(source)
