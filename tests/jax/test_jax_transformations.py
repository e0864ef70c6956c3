from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import ridgeline.jax
from jax_oracle import assert_close, assert_same_step, formula, ours, random

pytestmark = pytest.mark.usefixtures("devices")
KINDS = ["instance", "batch", "group"]


def both(transform, kind, **options):
    return [transform(partial(norm, kind, **options)) for norm in (ours, formula)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation", ["relu", "silu", "leaky_relu"])
@pytest.mark.parametrize("mapped", [{"x", "residual"}, {"scale"}])
def test_vmap(kind, activation, mapped):
    shapes = {"x": (2, 5, 4), "residual": (2, 5, 4), "scale": (4,), "bias": (4,)}
    shapes["input_bias"] = (4,)
    if activation == "leaky_relu":
        shapes["negative_slope"] = (4,)
    operands = random(**{name: (3, *s) if name in mapped else s for name, s in shapes.items()})
    axes = {name: 0 if name in mapped else None for name in shapes}

    def transform(norm):
        return lambda **each: jax.vmap(lambda each: norm(**each), (axes,))(each)

    assert_same_step(*both(transform, kind, activation=activation), operands)


def test_gradients_per_example_take_one_call_each_way():
    def transform(norm):
        grad = jax.grad(lambda scale, x: jnp.sin(norm(x[None], scale=scale)).sum())
        return jax.jit(jax.vmap(jax.vmap(grad, (None, 0)), (None, 0)))

    operands = random(scale=4, x=(2, 3, 5, 4)).values()
    found, exact = both(transform, "group")
    assert_close(found(*operands), exact(*operands))
    program = found.lower(*operands).compile().as_text()
    assert program.count('custom_call_target="ridgeline_') == 2
    assert " while(" not in program


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_hessian_and_checkpoint(activation):
    def transform(norm):
        return jax.jit(jax.hessian(jax.checkpoint(lambda x: (norm(x, residual=x) ** 3).sum())))

    x = random(x=(2, 3, 4))["x"]
    assert_close(*(hessian(x) for hessian in both(transform, "batch", activation=activation)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_the_parameters_gradients(kind, check_vma, devices):
    def sharded(norm, devices):
        specs = {"x": P("data"), "residual": P("data"), "scale": P(), "bias": P()}
        mapped = jax.shard_map(
            lambda each: norm(kind, **each, activation="relu"),
            mesh=Mesh(devices, ["data"]),
            in_specs=(specs,),
            out_specs=P("data"),
            check_vma=check_vma,
        )
        return lambda **each: mapped(each)

    shape = (2 * len(devices), 5, 4)
    operands = random(x=shape, residual=shape, scale=4, bias=4)
    assert_same_step(sharded(ours, devices), sharded(formula, devices), operands)


def test_weight_norm_under_vmap_and_shard_map(devices):
    def exact(v, g):
        return v * (g / jnp.linalg.norm(v, axis=-1))[..., None]

    function = jax.shard_map(
        jax.vmap(ridgeline.jax.weight_norm, (0, None)),
        mesh=Mesh(devices, ["models"]),
        in_specs=(P("models"), P()),
        out_specs=P("models"),
    )
    operands = random(v=(2 * len(devices), 3, 5), g=3)
    assert_same_step(lambda v, g: function(v, g), exact, operands, like="v")


def test_a_sharded_batch_keeps_its_global_statistics(devices):
    x = random(x=(2 * len(devices), 5, 4))["x"]
    sharded = jax.device_put(x, NamedSharding(Mesh(devices, ["data"]), P("data")))
    assert_close(ours("batch", sharded), formula("batch", x))


def test_only_what_is_needed_is_computed():
    x, scale = random("float32", x=(2, 5, 4), scale=4).values()
    grad = jax.jit(jax.grad(lambda x: ridgeline.jax.batch_norm(x, scale)[0][0, 0, 0]))
    program = grad.lower(x).compile().as_text()
    assert "grad_input" in program
    assert "grad_weight" not in program
    assert " reduce(" not in program


def test_more_callers_than_threads(devices):
    x = jax.device_put(random("float32", x=(4, 200, 200, 8))["x"], devices[0])
    expected = np.asarray(ours("group", x))
    with ThreadPoolExecutor(16) as pool:
        for found in pool.map(lambda _: np.asarray(ours("group", x)), range(32)):
            np.testing.assert_array_equal(found, expected)
