"""Batch, instance and group norm for TensorFlow, and Keras's layers on the same kernels.

Importing this module registers the graph ops. The first import compiles them for the installed
TensorFlow, which needs a C++20 compiler.
"""

from ridgeline._tensorflow.functions import (
    batchnorm_backward,
    batchnorm_forward,
    group_norm,
    instance_norm,
)
from ridgeline._tensorflow.layers import BatchNormalization, GroupNormalization

__all__ = [
    "BatchNormalization",
    "GroupNormalization",
    "batchnorm_backward",
    "batchnorm_forward",
    "group_norm",
    "instance_norm",
]
