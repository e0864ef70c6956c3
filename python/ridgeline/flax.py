"""Flax NNX's batch, group and instance norm on Ridgeline's kernels, with a fused activation.

They are subclasses of Flax's modules, with the same arguments and variables. A call that the
kernels cannot serve runs Flax's own code, and then the activation.
"""

from ridgeline._flax.modules import BatchNorm, GroupNorm, InstanceNorm

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm"]
