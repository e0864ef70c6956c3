"""What the graph ops register, and what they refuse."""

from functools import partial

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import ridgeline.tensorflow as rtf
from ridgeline._tensorflow import ops
from ridgeline._tensorflow.plain import Norm
from tensorflow_oracle import KINDS, norm

X = tf.ones([2, 4, 3])  # NCHW
C = tf.ones([4])


@pytest.mark.parametrize("direction", ["Forward", "Backward"])
@pytest.mark.parametrize("op", ["Batchnorm", "ActivatedBatchnorm", "Instancenorm", "Groupnorm"])
def test_kernels_are_registered_for_both_devices(op, direction):
    registered = kernels.get_registered_kernels_for_op(op + direction).kernel
    assert sorted(kernel.device_type for kernel in registered) == ["CPU", "GPU"]


@pytest.mark.parametrize(
    ("kind", "data_format", "x", "statistic"),
    [
        ("batch", "CHWN", [None, 5, 2], [6]),
        ("batch", "NHWC", None, [6]),
        ("instance", "CHWN", [6, None, 2], [2, 6]),
        ("instance", "NHWC", [None, 5, 5, None], [None, 6]),
        ("group", "NCHW", [2, None], [2, 3]),
        ("group", "NCHW", None, [None, 3]),
    ],
)
def test_shape_functions(kind, data_format, x, statistic):
    description = Norm(kind, 1e-5, data_format, num_groups=3)
    with tf.Graph().as_default():
        x, g, b = (tf.compat.v1.placeholder(tf.float32, shape) for shape in (x, [6], None))
        y, m, v = ops.run(description, "forward", x, g, b)
        parameters = [g] if kind == "batch" else [g, b]
        dx, dg, db = ops.run(description, "backward", y, x, *parameters, m, v)
    assert y.shape == dx.shape == x.shape
    assert m.shape.as_list() == v.shape.as_list() == statistic
    assert dg.shape == db.shape == [6]


@pytest.fixture(params=["eager", "graph", "unknown shapes", "xla"])
def refuses(request):
    """A graph refuses what it knows to be wrong when it is built, and the rest when it runs."""

    def check(function, inputs, message, in_graph=ValueError):
        error = in_graph
        if request.param == "eager":
            error = tf.errors.InvalidArgumentError
        elif request.param == "unknown shapes":
            signature = [tf.TensorSpec(None, tensor.dtype) for tensor in inputs]
            function = tf.function(function, input_signature=signature, autograph=False)
            error = (in_graph, tf.errors.InvalidArgumentError)
        else:
            function = tf.function(function, jit_compile=request.param == "xla", autograph=False)
        with pytest.raises(error, match=message):
            function(*inputs)

    return check


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((C, C, C), "rank 2"),
        ((tf.ones([]), C, C), "rank 2"),
        ((X, tf.ones([1]), C), "(g|weight) must have the shape"),
        ((X, C, tf.ones([5])), "(b|bias) must have the shape"),
        ((X, tf.ones([2, 4]), C), "g must have"),
        ((X, C, tf.ones([])), "b must have"),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_wrong_forward_shapes(refuses, kind, inputs, message):
    refuses(partial(norm, kind), inputs, message)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((tf.ones([2, 4, 1]), X, C, C, C), "(dy|grad_output) must have the shape"),
        ((C, X, C, C, C), "dy must have"),
        ((X, X, tf.ones([3]), C, C), "(g|weight) must have the shape"),
        ((X, X, C, tf.ones([1, 4]), C), "(m|mean) must have the shape"),
        ((X, X, C, C, tf.ones([3])), "(v|variance) must have the shape"),
    ],
)
def test_wrong_backward_shapes(refuses, inputs, message):
    refuses(partial(rtf.batchnorm_backward, eps=1e-5, data_format="NCHW"), inputs, message)


@pytest.mark.parametrize(
    ("x", "g", "message"),
    [(tf.float64, tf.float32, "double|float64"), (tf.half, tf.half, "half|float16")],
    ids=["x", "g"],
)
def test_wrong_dtypes(refuses, x, g, message):
    refuses(partial(norm, "batch"), (tf.cast(X, x), tf.cast(C, g), C), message, TypeError)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_groups": 3}, "num_groups must be a positive divisor"),
        ({"num_groups": 0}, "num_groups must be a positive divisor"),
        ({"num_groups": 2, "eps": -1.0}, "eps must not be negative"),
    ],
)
def test_wrong_attributes(refuses, arguments, message):
    refuses(partial(rtf.group_norm, data_format="NCHW", **arguments), [X], message)


def test_low_rank_without_parameters(refuses):
    refuses(rtf.instance_norm, [C], "rank 2")


def test_unknown_names():
    with pytest.raises(ValueError, match=r"data_format must be one of .* got 'HWCN'"):
        rtf.instance_norm(X, data_format="HWCN")
    with pytest.raises(ValueError, match=r"activation must be None or one of .* got 'tanh'"):
        rtf.instance_norm(X, activation="tanh")
    # As in a graph that a later release saved.
    with pytest.raises(tf.errors.InvalidArgumentError, match="activation is unknown, got 'tanh'"):
        ops.run(Norm("instance", 1e-5, "NCHW", "tanh"), "forward", X, C, C)
