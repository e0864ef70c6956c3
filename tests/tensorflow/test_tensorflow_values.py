"""Each element of each result against float64."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import ridgeline.tensorflow as rtf
import tensorflow_oracle as oracle
from tensorflow_oracle import CASES, EPS, FORMATS, KINDS

SHAPE = (3, 6, 5, 7)


def check(kind, shape, data_format, dtype=tf.float32, activation=None, wrap=lambda f: f):
    tensors, arrays = oracle.operands(shape, data_format, dtype)
    run = partial(oracle.differentiate, kind, data_format=data_format, activation=activation)
    actual = wrap(run)(*tensors)
    assert [result.dtype for result in actual] == [dtype, dtype, tf.float32, tf.float32]
    oracle.assert_results(actual, oracle.formula(kind, *arrays, activation), data_format)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16], ids=lambda d: d.name)
@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize(("kind", "activation"), CASES)
def test_dtypes_layouts_and_activations(kind, activation, data_format, dtype):
    check(kind, SHAPE, data_format, dtype, activation)


@pytest.mark.parametrize(
    "shape", [(1, 2), (5, 4), (1, 4, 1, 1), (3, 4, 1), (1, 2, 9), (2, 4, 3, 1, 5), (5, 34, 61, 67)]
)
@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_and_sizes(kind, data_format, shape):
    check(kind, shape, data_format)


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (2, 0, 3), (0, 4), (1, 0)])
@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_empty_input(kind, data_format, shape):
    tensors, _ = oracle.operands(shape, data_format)
    zeros = oracle.Results(*[np.zeros(shape)] * 2, *[np.zeros(shape[1])] * 2)
    oracle.assert_results(oracle.differentiate(kind, *tensors, data_format), zeros, data_format)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("data_format", FORMATS)
def test_batchnorm_forward_and_backward(data_format, xla):
    def both(x, g, b, dy):
        y, m, v = rtf.batchnorm_forward(x, g, b, EPS, data_format)
        return oracle.Results(y, *rtf.batchnorm_backward(dy, x, g, m, v, EPS, data_format)), m, v

    tensors, arrays = oracle.operands(SHAPE, data_format)
    results, m, v = tf.function(both, jit_compile=xla)(*tensors)
    oracle.assert_results(results, oracle.formula("batch", *arrays), data_format)
    oracle.assert_close(m, arrays[0].mean((0, 2, 3)))
    oracle.assert_close(v, arrays[0].var((0, 2, 3)))


def test_defaults_are_chwn_and_no_parameters():
    (x, g, b, _), (x64, g64, b64, dy64) = oracle.operands(SHAPE, "CHWN")
    ones, zeros = np.ones_like(g64), np.zeros_like(b64)
    for y, kind, parameters in [
        (rtf.batchnorm_forward(x, g, b, EPS)[0], "batch", (g64, b64)),
        (rtf.instance_norm(x, eps=EPS), "instance", (ones, zeros)),
        (rtf.instance_norm(x, g, eps=EPS), "instance", (g64, zeros)),
        (rtf.group_norm(x, oracle.GROUPS, b=b, eps=EPS), "group", (ones, b64)),
    ]:
        expected = oracle.formula(kind, x64, *parameters, dy64).y
        oracle.assert_close(y, oracle.lay_out(expected, "CHWN"))


@pytest.mark.parametrize("spec", [None, [None] * 4], ids=["rank", "sizes"])
@pytest.mark.parametrize(("kind", "data_format"), list(zip(KINDS, FORMATS, strict=True)))
def test_graph_with_unknown_shapes(kind, data_format, spec):
    signature = [tf.TensorSpec(shape) for shape in (spec, None, None, spec)]
    check(kind, SHAPE, data_format, wrap=partial(tf.function, input_signature=signature))


@pytest.mark.parametrize(
    ("kind", "activation", "data_format"),
    [(*case, FORMATS[index % 3]) for index, case in enumerate(CASES)],
)
def test_xla(kind, activation, data_format):
    dtype = tf.float16 if kind == "instance" else tf.float32
    check(kind, SHAPE, data_format, dtype, activation, partial(tf.function, jit_compile=True))
