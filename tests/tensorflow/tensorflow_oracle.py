"""The norms in float64 NumPy on (N, C, ...) arrays, and what the tests share."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import ridgeline.tensorflow as rtf

KINDS = ["batch", "instance", "group"]
FORMATS = ["CHWN", "NHWC", "NCHW"]
# Neither is a default, and eps is large enough to show in 16 bits.
EPS = 0.125
SLOPE = 0.25
GROUPS = 2


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def normal_cdf(z):
    return 0.5 * np.vectorize(math.erfc, otypes=[float])(-z / math.sqrt(2))


# Each gives the value and the derivative.
ACTIVATIONS = {
    None: lambda z: (z, 1),
    "relu": lambda z: (np.maximum(z, 0), z > 0),
    "leaky_relu": lambda z: (np.where(z > 0, z, SLOPE * z), np.where(z > 0, 1, SLOPE)),
    "silu": lambda z: (z * sigmoid(z), sigmoid(z) * (1 + z * sigmoid(-z))),
    "gelu": lambda z: (
        z * normal_cdf(z),
        normal_cdf(z) + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi),
    ),
    "relu6": lambda z: (np.clip(z, 0, 6), (z > 0) & (z < 6)),
    "hardswish": lambda z: (
        z * np.clip(z + 3, 0, 6) / 6,
        np.where(np.abs(z) < 3, z / 3 + 0.5, z > 0),
    ),
}
CASES = [("batch", None), *((kind, name) for kind in KINDS[1:] for name in ACTIVATIONS)]


class Results(NamedTuple):
    y: np.ndarray
    dx: np.ndarray
    dg: np.ndarray
    db: np.ndarray


def formula(kind, x, g, b, dy, activation=None):
    across_channel = (0, *range(2, x.ndim))

    def mean(values):
        if kind == "batch":
            return values.mean(across_channel, keepdims=True)
        groups = values.reshape(len(x), GROUPS if kind == "group" else x.shape[1], -1)
        return np.broadcast_to(groups.mean(-1, keepdims=True), groups.shape).reshape(x.shape)

    g, b = (np.expand_dims(vector, across_channel) for vector in (g, b))
    centred = x - mean(x)
    deviation = np.sqrt(mean(centred**2) + EPS)
    unit = centred / deviation
    y, slope = ACTIVATIONS[activation](unit * g + b)
    dz = dy * slope
    dx = (dz * g - mean(dz * g) - unit * mean(dz * g * unit)) / deviation
    return Results(y, dx, (dz * unit).sum(across_channel), dz.sum(across_channel))


def lay_out(array, data_format):
    """From (N, C, ...)."""
    if data_format == "NCHW":
        return array
    return np.moveaxis(array, 0 if data_format == "CHWN" else 1, -1)


def operands(shape, data_format="NCHW", dtype=tf.float32):
    """x, g, b and dy as tensors, and the same values in float64 for `formula`."""
    random = np.random.default_rng(0)
    x, dy = (random.normal(mean, 1, shape).astype(dtype.as_numpy_dtype) for mean in (1, 0))
    g, b = random.normal(0, 1, (2, shape[1])).astype(np.float32)
    tensors = [tf.constant(a) for a in (lay_out(x, data_format), g, b, lay_out(dy, data_format))]
    return tensors, [array.astype(np.float64) for array in (x, g, b, dy)]


def norm(kind, x, g, b, data_format="NCHW", activation=None):
    if kind == "batch":
        return rtf.batchnorm_forward(x, g, b, EPS, data_format)[0]
    fused = {"activation": activation, "negative_slope": SLOPE}
    if kind == "instance":
        return rtf.instance_norm(x, g, b, EPS, data_format, **fused)
    return rtf.group_norm(x, GROUPS, g, b, EPS, data_format, **fused)


def differentiate(kind, x, g, b, dy, data_format="NCHW", activation=None):
    with tf.GradientTape() as tape:
        tape.watch([x, g, b])
        y = norm(kind, x, g, b, data_format, activation)
    return Results(y, *tape.gradient(y, [x, g, b], dy))


def assert_close(actual, expected):
    """Allows one rounding to the result's dtype, and float32's error on the scale of the tensor."""
    rounding = {tf.float16: 2**-11, tf.bfloat16: 2**-8, tf.float32: 2**-24}[actual.dtype]
    assert actual.shape == expected.shape
    np.testing.assert_allclose(
        actual.numpy().astype(np.float64),
        expected,
        rtol=rounding,
        atol=2**-19 * np.abs(expected).max(initial=1),
        equal_nan=False,
    )


def assert_results(actual, expected, data_format):
    assert_close(actual.y, lay_out(expected.y, data_format))
    assert_close(actual.dx, lay_out(expected.dx, data_format))
    assert_close(actual.dg, expected.dg)
    assert_close(actual.db, expected.db)


def op_types(function):
    """Of a concrete function and all that it calls."""
    graph = function.graph.as_graph_def()
    bodies = [graph.node, *(callee.node_def for callee in graph.library.function)]
    return {node.op for body in bodies for node in body}


def ridgeline_ops(function):
    return {name for name in op_types(function) if name.endswith(("normForward", "normBackward"))}
