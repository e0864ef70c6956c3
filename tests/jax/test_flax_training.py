"""The NNX modules in a model, under NNX's transformations, and on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import ridgeline.flax
from flax_pairs import BATCH, GROUP, INSTANCE, NAMES, X, assert_alike, kernels_in, pair
from jax_oracle import ACTIVATIONS

IMAGES = np.random.default_rng(0).normal(1, 2, (4, 8, 6, 6, 3)).astype(np.float32)
TARGETS = IMAGES[:, :, :3].mean((2, 3)) - IMAGES[:, :, 3:].mean((2, 3))


def small_model(fused):
    rngs = nnx.Rngs(0)
    random = np.random.default_rng(1)

    def initial(key, shape, dtype):
        return jnp.asarray(random.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(dtype))

    def block(features, name, activation, **options):
        conv = nnx.Conv(features, 8, (3, 3), use_bias=False, kernel_init=initial, rngs=rngs)
        if fused:
            return conv, getattr(ridgeline.flax, name)(
                8, activation=activation, rngs=rngs, **options
            )
        norm = getattr(nnx, name)(8, rngs=rngs, **options)
        return conv, norm, lambda z: ACTIVATIONS[activation](z, None)

    # Smooth activations, since at a kink one rounding would change a gradient.
    return nnx.Sequential(
        *block(3, BATCH, "silu", momentum=0.8),
        *block(8, GROUP, "gelu", num_groups=2),
        *block(8, INSTANCE, "silu"),
        lambda x: x.reshape(len(x), -1),
        nnx.Linear(6 * 6 * 8, 3, kernel_init=initial, rngs=rngs),
    )


def train_step(model, images, targets):
    loss, gradients = nnx.value_and_grad(lambda m: jnp.square(m(images) - targets).mean())(model)
    parameters = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda p, g: p - 0.005 * g, parameters, gradients))
    return loss


@pytest.mark.usefixtures("devices")
def test_a_small_model_trains_to_the_same_losses():
    def train(model):
        step = nnx.jit(train_step)
        losses = [step(model, IMAGES[i % 4], TARGETS[i % 4]) for i in range(32)]
        model.eval()
        return np.array(losses), nnx.jit(lambda m: m(IMAGES[0]))(model)

    model = small_model(fused=True)
    jaxpr = jax.make_jaxpr(lambda: train_step(nnx.clone(model), IMAGES[0], TARGETS[0]))()
    assert kernels_in(jaxpr) == {"norm", "norm_grad"}
    assert "rsqrt" not in str(jaxpr)  # none of the three runs Flax's code
    with jax.default_matmul_precision("highest"):
        ours, theirs = train(model), train(small_model(fused=False))
    assert ours[0][-4:].mean() < 0.5 * ours[0][:4].mean()
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-4)
    np.testing.assert_allclose(ours[1], theirs[1], rtol=0, atol=1e-4)


def check(modules, function, on_kernels, x=X):
    """Compares what `function(module, x)` returns, and the state that it leaves."""

    def run(module, x):
        module = nnx.clone(module)
        return function(module, x), nnx.state(module)

    traced = jax.jit(lambda x: [run(module, x) for module in modules]).trace(x)
    assert bool(kernels_in(traced.jaxpr)) == on_kernels
    assert_alike(*traced.lower().compile()(x))


def stack_of(module, count):
    """As `nnx.vmap` of the constructor would give, with other variables in each copy."""
    graph, state = nnx.split(module)
    return nnx.merge(graph, jax.tree.map(lambda a: np.stack([a + i for i in range(count)]), state))


@pytest.mark.usefixtures("devices")
@pytest.mark.parametrize("name", NAMES)
def test_vmap_and_scan_over_a_stack_of_modules(name):
    def function(stack, x):
        mapped = nnx.vmap(lambda module, x: module(x))(stack, x)
        scan = nnx.scan(lambda module, x: module(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return mapped, scan(stack, x)

    check([stack_of(module, len(X)) for module in pair(name)], function, on_kernels=True)


@pytest.mark.usefixtures("devices")
@pytest.mark.parametrize("name", NAMES)
def test_axis_name_joins_the_statistics(name):
    function = nnx.vmap(lambda module, x: module(x), axis_name="replicas")
    modules = pair(name, axis_name="replicas")
    check([stack_of(module, len(X)) for module in modules], function, on_kernels=False)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_is_not_gathered_for_the_kernels(axis_type):
    mesh = Mesh(jax.devices("cpu"), ["data"], axis_types=(axis_type,))
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        check(pair(BATCH), lambda module, x: module(2 * x), on_kernels=False, x=x)


def test_shard_map_runs_the_kernels_on_each_shard():
    mesh = Mesh(jax.devices("cpu"), ["data"])
    function = nnx.shard_map(
        lambda module, x: module(x), mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data")
    )
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        check(pair(GROUP), function, on_kernels=True, x=x)
