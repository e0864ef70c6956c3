"""Gradients against TensorFlow's finite differences, and second derivatives against float64's."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import ridgeline.tensorflow as rtf
import tensorflow_oracle as oracle
from tensorflow_oracle import CASES, EPS, FORMATS, KINDS

SHAPE = (2, 4, 3)


def assert_gradient_check(function, inputs):
    # In float32 a step of 2^-7 leaves about 1e-4 each of rounding and of truncation error.
    for ours, numeric in zip(*tf.test.compute_gradient(function, inputs, 2**-7), strict=True):
        np.testing.assert_allclose(ours, numeric, atol=1e-3, rtol=0)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_gradient_check(kind, data_format):
    tensors, _ = oracle.operands(SHAPE, data_format)
    function = partial(oracle.norm, kind, data_format=data_format, activation="silu")
    assert_gradient_check(function, tensors[:3])


@pytest.mark.parametrize("used", [(1,), (2,), (0, 1, 2)], ids=["m", "v", "all"])
@pytest.mark.parametrize("graph", [False, True])
def test_gradient_through_the_statistics(graph, used):
    def function(x, g, b):
        results = rtf.batchnorm_forward(x, g, b, EPS, "NHWC")
        return sum(results[index] for index in used) + 0 * (g + b)

    tensors, _ = oracle.operands(SHAPE, "NHWC")
    assert_gradient_check(tf.function(function) if graph else function, tensors[:3])


def test_unused_statistics_cost_no_pass():
    tensors, _ = oracle.operands(SHAPE)
    function = tf.function(partial(oracle.differentiate, "batch")).get_concrete_function(*tensors)
    free = {"Placeholder", "Identity", "IdentityN", "StopGradient", "Const", "NoOp", "ZerosLike"}
    assert oracle.op_types(function) - free == {"BatchnormForward", "BatchnormBackward"}


def directional_derivative(function, arrays, directions, step=1e-6):
    ahead, behind = (
        function(*(a + sign * step * d for a, d in zip(arrays, directions, strict=True)))
        for sign in (1, -1)
    )
    return (ahead - behind) / (2 * step)


@pytest.mark.parametrize(
    ("kind", "activation", "data_format", "graph"),
    [(*case, FORMATS[index % 3], index % 4 == 0) for index, case in enumerate(CASES)],
)
def test_second_derivatives(kind, activation, data_format, graph):
    def second(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            _, *gradients = oracle.differentiate(kind, *inputs, data_format, activation)
            penalty = sum(tf.reduce_sum(gradient**2) for gradient in gradients)
        return tape.gradient(penalty, inputs, unconnected_gradients="zero")

    def penalty(*arrays):
        return sum((part**2).sum() for part in oracle.formula(kind, *arrays, activation)[1:])

    tensors, arrays = oracle.operands(SHAPE, data_format)
    actual = (tf.function(second) if graph else second)(*tensors)
    for index, array in enumerate(arrays):
        expected = np.empty_like(array)
        for element in np.ndindex(array.shape):
            directions = [np.zeros_like(other) for other in arrays]
            directions[index][element] = 1
            expected[element] = directional_derivative(penalty, arrays, directions)
        expected = oracle.lay_out(expected, data_format) if array.ndim > 1 else expected
        oracle.assert_close(actual[index], expected)


def test_gradient_of_batchnorm_backward_with_one_tensor_as_x_and_dy():
    def function(x, g):
        _, m, v = rtf.batchnorm_forward(x, g, g, EPS)
        return rtf.batchnorm_backward(x, x, g, m, v, EPS)[0]

    assert_gradient_check(function, oracle.operands((2, 2, 3), "CHWN")[0][:2])


def test_second_derivative_of_the_variance():
    (x, g, b, direction), (*_, direction64) = oracle.operands(SHAPE)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            v = rtf.batchnorm_forward(x, g, b, EPS, "NCHW")[2]
        dx = inner.gradient(v, x)
    centred = direction64 - direction64.mean((0, 2), keepdims=True)
    oracle.assert_close(outer.gradient(dx, x, direction), 2 * centred / 6)


def test_sparse_gradient():
    (x, g, b, dy), arrays = oracle.operands(SHAPE)
    with tf.GradientTape() as tape:
        tape.watch(x)
        rows = tf.gather(oracle.norm("group", x, g, b), [0, 1])
    oracle.assert_close(tape.gradient(rows, x, dy), oracle.formula("group", *arrays).dx)


def test_saved_graph_keeps_its_gradients(tmp_path):
    tensors, _ = oracle.operands(SHAPE, "NHWC")
    module = tf.Module()
    module.run = tf.function(
        lambda x, g, b: sum(rtf.batchnorm_forward(x, g, b, EPS, "NHWC")),
        input_signature=[tf.TensorSpec.from_tensor(tensor) for tensor in tensors[:3]],
    )
    tf.saved_model.save(module, tmp_path)
    assert_gradient_check(tf.saved_model.load(tmp_path).run, tensors[:3])
