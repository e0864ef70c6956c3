"""Checks arguments while JAX traces, since an error from a kernel would come only with a result."""

import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ridgeline._jax.native import Arrays
from ridgeline._jax.norm import ACTIVATIONS, Norm

FLOATS = ("float16", "bfloat16", "float32", "float64")


def floating(op: str, name: str, value: ArrayLike) -> jax.Array:
    array = jnp.asarray(value)
    if array.dtype.name not in FLOATS:
        raise TypeError(f"{op}: {name} must be one of {', '.join(FLOATS)}, got {array.dtype}")
    return array


def companion(
    op: str, name: str, value: ArrayLike, shapes: list[tuple[int, ...]], dtypes: list[Any]
) -> jax.Array:
    array = jnp.asarray(value)
    if array.shape not in shapes:
        expected = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{op}: {name} must have the shape {expected}, got {array.shape}")
    if array.dtype not in dtypes:
        expected = " or ".join(dict.fromkeys(jnp.dtype(dtype).name for dtype in dtypes))
        raise TypeError(f"{op}: {name} must be {expected}, got {array.dtype}")
    return array


def integer(op: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be a static integer, got {value!r}") from None


def axis_of(op: str, name: str, axis: int, shape: tuple[int, ...]) -> int:
    if not -len(shape) <= integer(op, name, axis) < len(shape):
        raise ValueError(f"{op}: {name} must be an axis of the shape {shape}, got {axis}")
    return axis % len(shape)


def number(op: str, name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a static number, got {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{op}: {name} must be finite, got {value}")
    return float(value)


def check_activation(op: str, activation: Any) -> None:
    names = [None if name == "none" else name for name in ACTIVATIONS if name != "prelu"]
    if activation not in names:
        raise ValueError(f"{op}: activation must be one of {names}, got {activation!r}")


def norm_operands(
    op: str,
    x: ArrayLike,
    channel_axis: int,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    residual: ArrayLike | None,
    input_bias: ArrayLike | None,
    slope: ArrayLike,
) -> Arrays:
    """Reshaped as the kernels take them, which moves no data."""
    x = floating(op, "x", x)
    if x.ndim < 2:
        raise ValueError(f"{op}: x must have a batch axis and a channel axis, got {x.shape}")
    axis = axis_of(op, "channel_axis", channel_axis, x.shape)
    first = 0 if op == "batch_norm" else 1
    if axis < first:
        raise ValueError(f"{op}: channel_axis must not be the batch axis, got {channel_axis}")
    channels = x.shape[axis]
    parts = (x.shape[:first], x.shape[first:axis], (channels,), x.shape[axis + 1 :])
    shape = tuple(map(math.prod, parts))

    dtypes = [x.dtype, jnp.float32]
    if op == "batch_norm" and axis > 0 and input_bias is not None:
        input_bias = companion(
            op, "input_bias", input_bias, [(channels,), (len(x), channels)], dtypes
        )
        if input_bias.ndim == 2:  # batch norm's kernels do not tell samples apart
            spatial = [other for other in range(1, x.ndim) if other != axis]
            x, input_bias = x + jnp.expand_dims(input_bias, spatial).astype(x.dtype), None

    operands = {"input": x.reshape(shape)}
    if residual is not None:
        residual = companion(op, "residual", residual, [x.shape], [x.dtype])
        operands["residual"] = residual.reshape(shape)
    shapes = [(channels,), (*x.shape[:first], channels)]
    for name, value in {"scale": scale, "bias": bias, "input_bias": input_bias}.items():
        if value is not None:
            array = companion(op, name, value, shapes, dtypes)
            operands["weight" if name == "scale" else name] = array
    if not isinstance(slope, numbers.Real):
        array = companion(op, "negative_slope", slope, [(), (1,), (channels,)], dtypes)
        operands["slope"] = jnp.broadcast_to(array, (channels,))
    return operands


def norm_options(
    op: str, operands: Arrays, groups: int | None, eps: float, activation: Any, slope: Any
) -> Norm:
    channels = operands["input"].shape[2]
    groups = max(channels, 1) if groups is None else integer(op, "num_groups", groups)
    if groups <= 0 or channels % groups != 0:
        raise ValueError(
            f"{op}: num_groups must be a positive divisor of the {channels} channels, got {groups}"
        )
    if number(op, "eps", eps) < 0:
        raise ValueError(f"{op}: eps must not be negative, got {eps}")
    check_activation(op, activation)
    if "slope" not in operands:
        return Norm(groups, float(eps), activation or "none", number(op, "negative_slope", slope))
    if activation != "leaky_relu":
        raise ValueError(
            f"{op}: an array as negative_slope needs activation 'leaky_relu', got {activation!r}"
        )
    return Norm(groups, float(eps), "prelu", 0.0)
