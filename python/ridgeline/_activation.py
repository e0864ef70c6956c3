"""The activations that kernels fuse in, and their formulas. The numbers are the C++ enum's."""

import math
from typing import NamedTuple

import ridgeline._torch  # noqa: F401  (first, for its message when PyTorch is missing)

# isort: split
import torch
from torch import Tensor
from torch.nn import functional

NONE, RELU, LEAKY_RELU, SILU, GELU, RELU6, HARDSWISH, PRELU = range(8)
NAMES = (None, "relu", "leaky_relu", "silu", "gelu", "relu6", "hardswish", "prelu")
"""By number. Users ask for the last as "leaky_relu" with a tensor for its slope."""


class Activation(NamedTuple):
    code: int
    negative_slope: float = 0.0
    slope: Tensor | None = None
    """PReLU's."""


NO_ACTIVATION = Activation(NONE)


def activation_code(name: str | None, last: int = HARDSWISH) -> int:
    offered = NAMES[: last + 1]
    if not (name is None or isinstance(name, str)) or name not in offered:
        raise ValueError(f"activation must be one of {list(offered)}, got {name!r}")
    return offered.index(name)


def activation_named(name: str | None, negative_slope: float | Tensor) -> Activation:
    code = activation_code(name)
    if isinstance(negative_slope, (float, int)):
        return Activation(code, negative_slope)
    if not isinstance(negative_slope, Tensor):
        kind = type(negative_slope).__name__
        raise TypeError(f"negative_slope must be a number or a Tensor, got {kind}")
    if code != LEAKY_RELU:
        raise ValueError(f"a Tensor as negative_slope needs activation 'leaky_relu', got {name!r}")
    return Activation(PRELU, 0.0, negative_slope)


def activate(z: Tensor, activation: int, negative_slope: float | Tensor) -> Tensor:
    if activation == RELU:
        return functional.relu(z)
    if activation in (LEAKY_RELU, PRELU):
        return torch.where(z <= 0, z * negative_slope, z)
    if activation == RELU6:
        return functional.relu6(z)
    if activation == HARDSWISH:
        return z * functional.relu6(z + 3) / 6
    if activation == SILU:
        return z * z.sigmoid()
    return functional.gelu(z) if activation == GELU else z


def through_activation(
    grad: Tensor, z: Tensor, activation: int, negative_slope: float | Tensor
) -> Tensor:
    if activation == RELU:
        return grad.masked_fill(z <= 0, 0)
    if activation in (LEAKY_RELU, PRELU):
        return torch.where(z <= 0, grad * negative_slope, grad)
    if activation == RELU6:
        return grad.masked_fill((z <= 0) | (z >= 6), 0)
    if activation == HARDSWISH:
        return torch.where(z >= 3, grad, grad * (z / 3 + 0.5)).masked_fill(z <= -3, 0)
    if activation == SILU:
        sigmoid = z.sigmoid()
        return grad * sigmoid * (1 + z * (1 - sigmoid))
    if activation == GELU:
        density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        return grad * (torch.special.ndtr(z) + z * density)
    return grad
