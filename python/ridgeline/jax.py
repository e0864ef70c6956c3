"""Instance, batch, group and weight norm for JAX, on the CPU and on CUDA.

A norm computes `activation(norm(x + input_bias) * scale + bias + residual)`. The batch axis is the
first. An array as `negative_slope` makes leaky ReLU a PReLU.
"""

import ridgeline._jax.native  # noqa: F401  (first, for its message when JAX is missing or old)

# isort: split
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ridgeline._jax import arguments
from ridgeline._jax.norm import normalise, normalise_batch
from ridgeline._jax.weight_norm import scale_slices

__all__ = ["batch_norm", "group_norm", "instance_norm", "weight_norm"]


def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = -1,
    activation: str | None = None,
    negative_slope: ArrayLike = 0.01,
    residual: ArrayLike | None = None,
    input_bias: ArrayLike | None = None,
) -> jax.Array:
    """Normalises each channel of each sample. `scale` and `bias` are (C,), or (N, C)."""
    op = "instance_norm"
    operands = arguments.norm_operands(
        op, x, channel_axis, scale, bias, residual, input_bias, negative_slope
    )
    norm = arguments.norm_options(op, operands, None, eps, activation, negative_slope)
    return normalise(norm, operands).reshape(jnp.shape(x))


def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = -1,
    activation: str | None = None,
    negative_slope: ArrayLike = 0.01,
    residual: ArrayLike | None = None,
    input_bias: ArrayLike | None = None,
) -> jax.Array:
    """Normalises each group of channels of each sample. `scale` and `bias` are (C,), or (N, C)."""
    op = "group_norm"
    operands = arguments.norm_operands(
        op, x, channel_axis, scale, bias, residual, input_bias, negative_slope
    )
    groups = arguments.integer(op, "num_groups", num_groups)
    norm = arguments.norm_options(op, operands, groups, eps, activation, negative_slope)
    return normalise(norm, operands).reshape(jnp.shape(x))


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = -1,
    activation: str | None = None,
    negative_slope: ArrayLike = 0.01,
    residual: ArrayLike | None = None,
    input_bias: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Normalises each channel over the batch. Also returns its mean and biased variance."""
    op = "batch_norm"
    operands = arguments.norm_operands(
        op, x, channel_axis, scale, bias, residual, input_bias, negative_slope
    )
    norm = arguments.norm_options(op, operands, None, eps, activation, negative_slope)
    y, mean, variance = normalise_batch(norm, operands)
    return y.reshape(jnp.shape(x)), mean, variance


def weight_norm(v: ArrayLike, g: ArrayLike, axis: int | None = 0) -> jax.Array:
    """`g * v / norm(v)`, the norm taken over every axis but `axis`, or over all if that is None.

    `g` is a vector, or has v's shape with ones on the other axes.
    """
    op = "weight_norm"
    v = arguments.floating(op, "v", v)
    shapes: list[tuple[int, ...]]
    if axis is None:
        sizes, shapes = (1, 1, v.size), [(), (1,), (1,) * v.ndim]
    else:
        axis = arguments.axis_of(op, "axis", axis, v.shape)
        sizes = (math.prod(v.shape[:axis]), v.shape[axis], math.prod(v.shape[axis + 1 :]))
        shapes = [(sizes[1],), tuple(sizes[1] if i == axis else 1 for i in range(v.ndim))]
    g = arguments.companion(op, "g", g, shapes, [v.dtype, jnp.float32])
    return scale_slices(v.reshape(sizes), g.reshape(sizes[1])).reshape(v.shape)
