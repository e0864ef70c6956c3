"""The norms as functions: the graph ops, or plain ops under XLA."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from ridgeline._tensorflow import ops, plain
from ridgeline._tensorflow.plain import Norm, Triple


def batchnorm_forward(
    x: tf.Tensor, g: tf.Tensor, b: tf.Tensor, eps: float, data_format: str = "CHWN"
) -> Triple:
    """Returns `y = (x - m) / sqrt(v + eps) * g + b`, the mean m and the biased variance v.

    x is float16, bfloat16 or float32, laid out as "CHWN", "NHWC" or "NCHW" with any number of
    spatial axes. g, b, m and v are float32, with one value per channel.
    """
    norm = Norm("batch", eps, _known_format(data_format))
    x, g, b = _tensors(x, g, b)
    if ops.in_xla():
        ops.check(norm, "forward", x, g, b)
        return plain.forward(norm, x, g, b), *plain.batch_moments(norm, x)
    y, m, v = ops.run(norm, "forward", x, g, b)
    return y, *_as_moments_of(norm, x, m, v)


def batchnorm_backward(
    dy: tf.Tensor,
    x: tf.Tensor,
    g: tf.Tensor,
    m: tf.Tensor,
    v: tf.Tensor,
    eps: float,
    data_format: str = "CHWN",
) -> Triple:
    """Returns dx, dg and db, given y's gradient and the m and v that `batchnorm_forward` gave."""
    norm = Norm("batch", eps, _known_format(data_format))
    inputs = _tensors(dy, x, g, m, v)
    if ops.in_xla():
        ops.check(norm, "backward", *inputs)
        return plain.batch_backward(norm, *inputs)
    return ops.run(norm, "backward", *inputs)


def instance_norm(
    x: tf.Tensor,
    g: tf.Tensor | None = None,
    b: tf.Tensor | None = None,
    eps: float = 1e-5,
    data_format: str = "CHWN",
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> tf.Tensor:
    """Returns `activation(norm(x) * g + b)`, with statistics for each channel of each sample."""
    norm = Norm(
        "instance", eps, _known_format(data_format), known_activation(activation), negative_slope
    )
    return normalize(norm, x, g, b)


def group_norm(
    x: tf.Tensor,
    num_groups: int,
    g: tf.Tensor | None = None,
    b: tf.Tensor | None = None,
    eps: float = 1e-5,
    data_format: str = "CHWN",
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> tf.Tensor:
    """Like `instance_norm`, with statistics for each of `num_groups` runs of adjacent channels."""
    name = known_activation(activation)
    norm = Norm("group", eps, _known_format(data_format), name, negative_slope, num_groups)
    return normalize(norm, x, g, b)


def normalize(norm: Norm, x: tf.Tensor, g: tf.Tensor | None, b: tf.Tensor | None) -> tf.Tensor:
    inputs = with_defaults(norm, x, g, b)
    if ops.in_xla():
        ops.check(norm, "forward", *inputs)
        return plain.forward(norm, *inputs)
    return ops.run(norm, "forward", *inputs)[0]


def with_defaults(
    norm: Norm, x: tf.Tensor, g: tf.Tensor | None, b: tf.Tensor | None
) -> list[tf.Tensor]:
    """A forward op's inputs, with ones for an absent g and zeros for an absent b."""
    (x,) = _tensors(x)
    if g is None or b is None:
        axis = plain.CHANNEL_AXIS[norm.data_format]
        # Too low a rank is left for the op to report.
        channels = 1 if x.shape.rank in (0, 1) else tf.shape(x)[axis]
        g = tf.ones([channels], tf.float32) if g is None else g
        b = tf.zeros([channels], tf.float32) if b is None else b
    return _tensors(x, g, b)


def _as_moments_of(
    norm: Norm, x: tf.Tensor, m: tf.Tensor, v: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Gives m and v a gradient apart from y's, so that it runs only if one of them is used."""

    @tf.custom_gradient
    def attach(x: tf.Tensor, m: tf.Tensor, v: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        def gradient(dm: tf.Tensor, dv: tf.Tensor) -> list[Any]:
            return [*ops.pull_back(partial(plain.batch_moments, norm), [x], (dm, dv)), None, None]

        return (tf.identity(m), tf.identity(v)), gradient

    return attach(x, tf.stop_gradient(m), tf.stop_gradient(v))


def _tensors(*values: Any) -> list[tf.Tensor]:
    return [tf.convert_to_tensor(value) for value in values]


def _known_format(data_format: str) -> str:
    if data_format not in plain.CHANNEL_AXIS:
        raise ValueError(
            f"data_format must be one of {list(plain.CHANNEL_AXIS)}, got {data_format!r}"
        )
    return data_format


def known_activation(activation: str | None) -> str:
    names = [name for name in plain.ACTIVATIONS if name != "none"]
    if activation is not None and activation not in names:
        raise ValueError(f"activation must be None or one of {names}, got {activation!r}")
    return activation or "none"
