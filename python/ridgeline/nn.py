"""PyTorch's norm layers and weight norm on Ridgeline's kernels, and a 2:4 sparse linear layer.

Each norm is a subclass of PyTorch's, with the same arguments and `state_dict`, plus `activation`.

Instance, batch and group norm also take `negative_slope`, and have
`forward(input, residual=None, *, mask=None)`. The residual is added before the activation, and the
mask is true where the input is valid. A layer of PyTorch's that `accelerate` has swapped counts as
an instance too.

Layer and RMS norm also take `dim` and `weight_offset`. `forward(input, add=None)` adds before the
norm, and then returns the result and the sum.
"""

from ridgeline import _layers
from ridgeline._accelerate.model import fold_weight_norms
from ridgeline._row_norm import layers as _rows
from ridgeline._sparse.layer import SparseLinear
from ridgeline._weight_norm.layers import remove_weight_norm, weight_norm

# After the binding, which explains a missing PyTorch.
from torch.nn.modules import batchnorm as _batch, instancenorm as _instance  # isort: skip

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "SparseLinear",
    "SyncBatchNorm",
    "fold_weight_norms",
    "remove_weight_norm",
    "weight_norm",
]


class InstanceNorm1d(_layers.FusedInstanceNorm, _instance.InstanceNorm1d):
    """Instance norm of (N, C, L) or (C, L)."""


class InstanceNorm2d(_layers.FusedInstanceNorm, _instance.InstanceNorm2d):
    """Instance norm of (N, C, H, W) or (C, H, W)."""


class InstanceNorm3d(_layers.FusedInstanceNorm, _instance.InstanceNorm3d):
    """Instance norm of (N, C, D, H, W) or (C, D, H, W)."""


class BatchNorm1d(_layers.FusedBatchNorm, _batch.BatchNorm1d):
    """Batch norm of (N, C) or (N, C, L)."""


class BatchNorm2d(_layers.FusedBatchNorm, _batch.BatchNorm2d):
    """Batch norm of (N, C, H, W)."""


class BatchNorm3d(_layers.FusedBatchNorm, _batch.BatchNorm3d):
    """Batch norm of (N, C, D, H, W)."""


class SyncBatchNorm(_layers.FusedSyncBatchNorm):
    """Batch norm of (N, C, ...), in training over the batches of all ranks of a process group."""


class GroupNorm(_layers.FusedGroupNorm):
    """Group norm of (N, C, ...)."""


class LayerNorm(_rows.FusedLayerNorm):
    """Layer norm over the last axes, or over axis `dim`."""


class RMSNorm(_rows.FusedRMSNorm):
    """RMS norm over the last axes, or over axis `dim`."""
