"""Checks a module's call, and decides whether the kernels give Flax's result for it."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from ridgeline._jax import arguments

Operands = tuple[jax.Array, jax.Array | None, jax.Array | None]
"""x, scale and bias."""


def check_input(op: str, x: Any, mask: Any) -> None:
    if not hasattr(x, "shape"):
        raise TypeError(f"{op}: x must be an array, got {type(x).__name__}")
    if mask is None:
        return
    if not hasattr(mask, "shape"):
        raise TypeError(f"{op}: mask must be an array, got {type(mask).__name__}")
    pairs = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    if mask.ndim > x.ndim or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"{op}: mask must broadcast to x's shape {x.shape}, got {mask.shape}")


def sorted_axes(op: str, name: str, axes: Any, x: jax.Array) -> list[int]:
    """From one axis or several, which may count from the end."""
    several = axes if isinstance(axes, Iterable) else [axes]
    return sorted({arguments.axis_of(op, name, axis, x.shape) for axis in several})


def check_features(op: str, x: jax.Array, axes: list[int], num_features: int) -> None:
    if math.prod(x.shape[axis] for axis in axes) != num_features:
        raise ValueError(
            f"{op}: x must have num_features={num_features} along the axes {axes}, "
            f"got the shape {x.shape}"
        )


def kernel_operands(module: Any, x: jax.Array, mask: Any, *statistics: Any) -> Operands | None:
    """In the dtypes that Flax would compute with, or None if the call is left to Flax.

    Running statistics take part in choosing the dtype.
    """
    if mask is not None or module.axis_name is not None:
        return None
    if not isinstance(module.epsilon, numbers.Real) or x.size == 0:
        return None
    variables = (*statistics, module.scale, module.bias)
    values = [None if variable is None else variable[...] for variable in variables]
    x, *_, scale, bias = module.promote_dtype((x, *values), dtype=module.dtype)
    arrays = [array for array in (x, scale, bias) if array is not None]

    # The kernels write x's dtype. With a user's `promote_dtype`, Flax's result may have another.
    result = jnp.result_type(*arrays) if module.dtype is None else jnp.dtype(module.dtype)
    if x.dtype != result or result.name not in arguments.FLOATS:
        return None
    if any(array.dtype not in (result, jnp.float32) or _may_be_split(array) for array in arrays):
        return None
    return x, scale, bias


def _may_be_split(array: jax.Array) -> bool:
    """XLA would gather a sharded array for a kernel, and can run Flax's code on the shards.

    An axis of the mesh is manual inside `shard_map`, where the array is one shard already.
    """
    sharding = jax.typeof(array).sharding
    mesh = sharding.mesh
    sizes = [size for name, size in mesh.shape.items() if name not in mesh.manual_axes]
    return math.prod(sizes) > 1 or any(axis is not None for axis in sharding.spec)
