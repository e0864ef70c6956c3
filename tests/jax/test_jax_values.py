from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import ridgeline.jax
from jax_oracle import ACTIVATIONS, assert_close, assert_same_step, formula, ours, random

pytestmark = pytest.mark.usefixtures("devices")
KINDS = ["instance", "batch", "group"]
DTYPES = ["float16", "bfloat16", "float32", "float64"]


def check(kind, operands, **options):
    assert_same_step(partial(ours, kind, **options), partial(formula, kind, **options), operands)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [-1, 1, 2])
def test_layouts_and_dtypes(kind, dtype, axis):
    shape = (3, 6, 10, 16)
    operands = random(dtype, x=shape, bias=shape[axis]) | random("float32", scale=shape[axis])
    check(kind, operands, channel_axis=axis, activation="silu", eps=0.1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_residuals_and_styles(activation, dtype):
    operands = random(dtype, x=(3, 7, 6), residual=(3, 7, 6), scale=(3, 6), bias=6)
    check("group", operands, activation=activation, negative_slope=0.2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("input_bias", "slope"), [(6, ()), ((3, 6), 6)])
def test_input_bias_and_prelu(kind, input_bias, slope):
    operands = random(x=(3, 7, 6), scale=6, input_bias=input_bias, negative_slope=slope)
    check(kind, operands, activation="leaky_relu")


@pytest.mark.parametrize(
    ("kind", "shape", "axis"),
    [
        ("batch", (6, 5, 4, 8), 0),
        ("batch", (9, 4), -1),
        ("group", (3, 8), -1),
        ("instance", (2, 40, 41, 42, 8), -1),
        ("instance", (2, 8, 40, 41, 42), 1),
    ],
)
def test_shapes_without_parameters(kind, shape, axis):
    check(kind, random("float32", x=shape), channel_axis=axis)


@pytest.mark.parametrize("kind", ["instance", "batch"])
def test_one_value_per_statistic_gives_the_bias(kind):
    operands = random(x=(1, 4), scale=4, bias=4)
    np.testing.assert_array_equal(ours(kind, **operands)[0], operands["bias"])
    check(kind, operands)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_inputs_have_zero_gradients(kind, shape):
    def loss(x, scale):
        return ours(kind, x, scale=scale, residual=x, activation="relu").sum()

    grad_x, grad_scale = jax.grad(loss, (0, 1))(jnp.ones(shape), jnp.ones(shape[-1]))
    assert grad_x.shape == shape
    np.testing.assert_array_equal(grad_scale, np.zeros(shape[-1]))


def test_statistics_far_from_zero():
    x = random("float32", x=(50, 30, 4))["x"] + 1e4
    exact = np.asarray(x, np.float64)
    _, mean, variance = ridgeline.jax.batch_norm(x)
    assert_close(mean, exact.mean((0, 1)))
    # A large mean may cost its own rounding, and no more. A sum of squares would be off by about 8.
    assert np.abs(variance - exact.var((0, 1))).max() < np.spacing(np.float32(1e4)) / 2


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(kind):
    operands = random(x=(2, 5, 4), scale=4, bias=4, residual=(2, 5, 4))
    function = jax.jit(lambda each: ours(kind, **each, activation="gelu"))
    check_grads(function, (operands,), order=2, modes=["rev"])


def test_gradients_flow_through_the_statistics():
    function = jax.jit(ridgeline.jax.batch_norm)
    operands = random(x=(3, 5, 4), scale=4, input_bias=4)
    check_grads(lambda each: function(**each), (operands,), order=2, modes=["rev"])
    x = random(x=(3, 5, 4))["x"]
    alone = jax.grad(lambda x: function(x)[2].sum())(x)
    assert_close(alone, jax.grad(lambda x: x.var((0, 1)).sum())(x))


def weight_formula(v, g, axis):
    others = tuple(i for i in range(v.ndim) if axis is None or i != axis % v.ndim)
    norms = jnp.sqrt(jnp.square(v).sum(others, keepdims=True))
    return v * g.reshape(norms.shape) / norms


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("axis", "g"), [(0, 6), (1, (1, 5, 1)), (-1, 16), (None, ())])
def test_weight_norm(dtype, axis, g):
    function, exact = (partial(f, axis=axis) for f in (ridgeline.jax.weight_norm, weight_formula))
    assert_same_step(function, exact, random(dtype, v=(6, 5, 16), g=g), like="v")


def test_weight_norm_second_derivatives():
    operands = tuple(random(v=(3, 4, 2), g=3).values())
    check_grads(jax.jit(ridgeline.jax.weight_norm), operands, order=2, modes=["rev"])
