"""Builds a Ridgeline module and Flax's with the same variables, and compares their results."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import ridgeline.flax

NAMES = BATCH, GROUP, INSTANCE = "BatchNorm", "GroupNorm", "InstanceNorm"
# Like the parameters below, exact in 16 bits: XLA may skip a rounding that Flax's code asks for.
X = np.float32(np.random.default_rng(0).normal(0.5, 1, (4, 3, 5, 6)).astype(jnp.bfloat16))


def ramp(start, stop):
    return lambda key, shape, dtype: jnp.asarray(np.linspace(start, stop, *shape).astype(dtype))


def pair(name, activation=None, negative_slope=0.01, **options):
    """Ours and Flax's, which has no activation."""
    defaults = {
        "scale_init": ramp(0.5, 1.75),
        "bias_init": ramp(-0.375, 0.875),
        "rngs": nnx.Rngs(0),
    }
    options = defaults | ({"num_groups": 2} if name == GROUP else {}) | options
    fused = {"activation": activation, "negative_slope": negative_slope}
    return getattr(ridgeline.flax, name)(6, **options, **fused), getattr(nnx, name)(6, **options)


def kernels_in(jaxpr):
    return set(re.findall(r"target_name=ridgeline_(\w+)", str(jaxpr)))


def assert_alike(ours, theirs):
    """Each element, within one rounding to its dtype and what float32 loses on the two sides."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        rounding = float(jnp.finfo(found.dtype).eps)
        found, expected = (np.asarray(each).astype(np.complex128) for each in (found, expected))
        slack = 8e-6 * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(found, expected, rounding, slack, equal_nan=False)
