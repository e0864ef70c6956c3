"""The activations that kernels fuse in, and their formulas. The numbers are the C++ enum's."""

import math

import ridgeline._torch  # noqa: F401  (first, for its message when PyTorch is missing)

# isort: split
import torch
from torch import Tensor
from torch.nn import functional

NONE, RELU, LEAKY_RELU, SILU, GELU = range(5)
ACTIVATIONS = {None: NONE, "relu": RELU, "leaky_relu": LEAKY_RELU, "silu": SILU, "gelu": GELU}


def activation_code(name: str | None, negative_slope: float) -> int:
    if not isinstance(negative_slope, (float, int)):
        raise TypeError(f"negative_slope must be a number, got {type(negative_slope).__name__}")
    if not (name is None or isinstance(name, str)) or name not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {name!r}")
    return ACTIVATIONS[name]


def activate(z: Tensor, activation: int, negative_slope: float) -> Tensor:
    if activation == RELU:
        return functional.relu(z)
    if activation == LEAKY_RELU:
        return functional.leaky_relu(z, negative_slope)
    if activation == SILU:
        return z * z.sigmoid()
    return functional.gelu(z) if activation == GELU else z


def through_activation(grad: Tensor, z: Tensor, activation: int, negative_slope: float) -> Tensor:
    if activation == RELU:
        return grad.masked_fill(z <= 0, 0)
    if activation == LEAKY_RELU:
        return torch.where(z <= 0, grad * negative_slope, grad)
    if activation == SILU:
        sigmoid = z.sigmoid()
        return grad * sigmoid * (1 + z * (1 - sigmoid))
    if activation == GELU:
        density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        return grad * (torch.special.ndtr(z) + z * density)
    return grad
