"""The norms in TensorFlow's own ops, for XLA and for derivatives that the kernels do not give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

Triple = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


def _relu6(z: tf.Tensor) -> tf.Tensor:
    return tf.where(z <= 0, 0.0, tf.where(z >= 6, 6.0, z))


# By the name that the ops know. Each takes the values and the negative slope.
ACTIVATIONS: dict[str, Callable[[tf.Tensor, float], tf.Tensor]] = {
    "none": lambda z, _: z,
    "relu": lambda z, _: tf.where(z <= 0, 0.0, z),
    "leaky_relu": lambda z, slope: tf.where(z <= 0, slope * z, z),
    "silu": lambda z, _: z * tf.sigmoid(z),
    "gelu": lambda z, _: 0.5 * z * tf.math.erfc(-(0.5**0.5) * z),
    "relu6": lambda z, _: _relu6(z),
    "hardswish": lambda z, _: z * _relu6(z + 3) / 6,
}
CHANNEL_AXIS = {"CHWN": 0, "NHWC": -1, "NCHW": 1}


@dataclass(frozen=True)
class Norm:
    """A norm and its ops' attributes."""

    kind: Literal["batch", "instance", "group"]
    eps: float
    data_format: str
    activation: str = "none"
    negative_slope: float = 0.01
    num_groups: int = 1


class _Grouped:
    """Views x with four axes: samples, groups, the channels of a group, and positions."""

    def __init__(self, norm: Norm, x: tf.Tensor) -> None:
        self.order, sample, spatial = {
            "CHWN": ("gcpn", -1, slice(1, -1)),
            "NHWC": ("npgc", 0, slice(1, -1)),
            "NCHW": ("ngcp", 0, slice(2, None)),
        }[norm.data_format]
        self.like = x
        shape = tf.shape(x, tf.int64)
        channels = shape[CHANNEL_AXIS[norm.data_format]]
        self.sizes = {
            "n": shape[sample],
            "g": channels,
            "c": 1,
            "p": tf.reduce_prod(shape[spatial]),
        }
        if norm.kind == "group":
            self.sizes |= {"g": norm.num_groups, "c": channels // norm.num_groups}
        self.reduced = "ncp" if norm.kind == "batch" else "cp"

    def view(self, tensor: tf.Tensor, axes: str = "ngcp") -> tf.Tensor:
        """In float32, with length 1 along the axes that `tensor` does not have."""
        sizes = [tf.cast(self.sizes[axis] if axis in axes else 1, tf.int64) for axis in self.order]
        return tf.reshape(tf.cast(tensor, tf.float32), tf.stack(sizes))

    def like_x(self, view: tf.Tensor) -> tf.Tensor:
        result = tf.reshape(tf.cast(view, self.like.dtype), tf.shape(self.like, tf.int64))
        result.set_shape(self.like.shape)
        return result

    def sum(self, view: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(view, [self.order.index(axis) for axis in self.reduced], keepdims=True)

    def mean(self, view: tf.Tensor) -> tf.Tensor:
        """Zero where there are no values, as in the kernels."""
        count = tf.reduce_prod([tf.cast(self.sizes[axis], tf.float32) for axis in self.reduced])
        return self.sum(view) / tf.maximum(count, 1.0)


def batch_moments(norm: Norm, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    _, mean, variance = _centre(_Grouped(norm, x), x)
    return tf.reshape(mean, [-1]), tf.reshape(variance, [-1])


def forward(norm: Norm, x: tf.Tensor, g: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    grouped = _Grouped(norm, x)
    centred, _, variance = _centre(grouped, x)
    z = centred * tf.math.rsqrt(variance + norm.eps) * grouped.view(g, "gc") + grouped.view(b, "gc")
    return grouped.like_x(ACTIVATIONS[norm.activation](z, norm.negative_slope))


def batch_backward(
    norm: Norm, dy: tf.Tensor, x: tf.Tensor, g: tf.Tensor, m: tf.Tensor, v: tf.Tensor
) -> Triple:
    grouped = _Grouped(norm, x)
    dy = grouped.view(dy)
    scale = tf.math.rsqrt(grouped.view(v, "g") + norm.eps)
    unit = (grouped.view(x) - grouped.view(m, "g")) * scale
    dx = grouped.view(g, "g") * scale * (dy - grouped.mean(dy) - unit * grouped.mean(dy * unit))
    dg, db = (tf.reshape(grouped.sum(terms), [-1]) for terms in (dy * unit, dy))
    return grouped.like_x(dx), dg, db


def _centre(grouped: _Grouped, x: tf.Tensor) -> Triple:
    values = grouped.view(x)
    mean = grouped.mean(values)
    centred = values - mean
    return centred, mean, grouped.mean(tf.square(centred))
