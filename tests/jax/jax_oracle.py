"""The formulas, written without the binding's reshapes, and comparisons with them in float64."""

import jax
import jax.numpy as jnp
import numpy as np

import ridgeline.jax

ACTIVATIONS = {
    None: lambda z, slope: z,
    "relu": lambda z, slope: jax.nn.relu(z),
    "leaky_relu": jax.nn.leaky_relu,
    "silu": lambda z, slope: jax.nn.silu(z),
    "gelu": lambda z, slope: jax.nn.gelu(z, approximate=False),
    "relu6": lambda z, slope: jnp.clip(z, 0, 6),
    "hardswish": lambda z, slope: z * jnp.clip(z + 3, 0, 6) / 6,
}
GROUPS = 2


def ours(kind, x, **arguments):
    if kind == "group":
        return ridgeline.jax.group_norm(x, GROUPS, **arguments)
    if kind == "batch":
        return ridgeline.jax.batch_norm(x, **arguments)[0]
    return ridgeline.jax.instance_norm(x, **arguments)


def formula(
    kind,
    x,
    scale=None,
    bias=None,
    residual=None,
    channel_axis=-1,
    activation=None,
    negative_slope=0.01,
    eps=1e-5,
    input_bias=None,
):
    def spread(parameter):
        return parameter.reshape(-1, *[1] * (z.ndim - 2), z.shape[-1])

    z = jnp.moveaxis(x, channel_axis, -1)
    z = z if input_bias is None else z + spread(input_bias)
    groups = GROUPS if kind == "group" else z.shape[-1]
    rows = z.reshape(1 if kind == "batch" else len(z), -1, groups, z.shape[-1] // groups)
    mean, variance = rows.mean((1, 3), keepdims=True), rows.var((1, 3), keepdims=True)
    z = ((rows - mean) / jnp.sqrt(variance + eps)).reshape(z.shape)
    z = z if scale is None else z * spread(scale)
    z = jnp.moveaxis(z if bias is None else z + spread(bias), -1, channel_axis)
    return ACTIVATIONS[activation](z if residual is None else z + residual, negative_slope)


def random(dtype="float64", **shapes):
    rng = np.random.default_rng(0)
    return {
        name: jnp.asarray(rng.normal(0.5, 1, shape).astype(jnp.dtype(dtype)))
        for name, shape in shapes.items()
    }


def assert_close(found, expected):
    """Each element, within one rounding to its dtype and what float32 arithmetic loses."""
    for ours, exact in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.shape == exact.shape
        slack = (1e-11 if ours.dtype == jnp.float64 else 4e-6) * max(np.abs(exact).max(), 1)
        rounding = float(jnp.finfo(ours.dtype).eps)
        np.testing.assert_allclose(np.asarray(ours, np.float64), exact, rounding, slack)


def assert_same_step(function, exact, operands, like="x"):
    """The result and all gradients. Both functions take the operands by name."""

    def step(function, operands, grad):
        output, pull_back = jax.vjp(lambda each: function(**each), operands)
        return output, pull_back(grad)

    shape = jax.eval_shape(function, **operands).shape
    grad = np.cos(np.arange(np.prod(shape))).reshape(shape).astype(operands[like].dtype)
    wide = jax.tree.map(lambda array: np.asarray(array, np.float64), (operands, grad))
    found = jax.jit(step, static_argnums=0)(function, operands, grad)
    assert found[0].dtype == grad.dtype
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(found, jax.jit(step, static_argnums=0)(exact, *wide))
