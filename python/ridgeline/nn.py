"""PyTorch's norm layers and weight norm on Ridgeline's kernels, and a 2:4 sparse linear layer.

Each norm is a subclass of PyTorch's, with the same arguments and `state_dict`, plus `activation`
and `negative_slope`. `forward(input, residual=None)` adds the residual before the activation.
"""

from ridgeline._norm import layer as _layer
from ridgeline._norm import sync as _sync
from ridgeline._sparse.layer import SparseLinear
from ridgeline._weight_norm.layers import fold_weight_norms, remove_weight_norm, weight_norm

import torch  # isort: skip  (after the binding, which explains a missing PyTorch)

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "SparseLinear",
    "SyncBatchNorm",
    "fold_weight_norms",
    "remove_weight_norm",
    "weight_norm",
]


class InstanceNorm1d(_layer.FusedInstanceNorm, torch.nn.InstanceNorm1d):
    """Instance norm of (N, C, L) or (C, L)."""


class InstanceNorm2d(_layer.FusedInstanceNorm, torch.nn.InstanceNorm2d):
    """Instance norm of (N, C, H, W) or (C, H, W)."""


class InstanceNorm3d(_layer.FusedInstanceNorm, torch.nn.InstanceNorm3d):
    """Instance norm of (N, C, D, H, W) or (C, D, H, W)."""


class BatchNorm1d(_layer.FusedBatchNorm, torch.nn.BatchNorm1d):
    """Batch norm of (N, C) or (N, C, L)."""


class BatchNorm2d(_layer.FusedBatchNorm, torch.nn.BatchNorm2d):
    """Batch norm of (N, C, H, W)."""


class BatchNorm3d(_layer.FusedBatchNorm, torch.nn.BatchNorm3d):
    """Batch norm of (N, C, D, H, W)."""


class SyncBatchNorm(_sync.FusedSyncBatchNorm):
    """Batch norm of (N, C, ...), in training over the batches of all ranks of a process group."""


class GroupNorm(_layer.FusedGroupNorm):
    """Group norm of (N, C, ...)."""
