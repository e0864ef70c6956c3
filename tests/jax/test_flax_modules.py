"""The NNX modules beside Flax's own: each argument, and whether the kernels serve it."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import ridgeline.flax
from flax_pairs import BATCH, GROUP, INSTANCE, NAMES, X, assert_alike, kernels_in, pair
from jax_oracle import ACTIVATIONS, assert_close, formula

MASK = np.broadcast_to(np.arange(5)[:, None] < 3, X.shape)
BF16 = X.astype(jnp.bfloat16)


def unpromoted(arrays, dtype):
    return arrays


# The module, its options, x, and the call's other arguments.
ON_KERNELS = [
    *((name, {"activation": "silu", "epsilon": 0.5}, X, {}) for name in NAMES),
    (BATCH, {"axis": 0, "momentum": 0.6, "use_bias": False}, X.T, {}),
    (BATCH, {"axis": (2,), "use_scale": False, "use_fast_variance": False}, X.swapaxes(2, 3), {}),
    (BATCH, {"use_running_average": True}, X[0, 0], {"use_running_average": False}),
    (BATCH, {"epsilon": 0.5}, X[0, 0, 0], {}),
    (BATCH, {"use_bias": False, "use_scale": False}, BF16, {}),
    (BATCH, {"param_dtype": jnp.float64}, X, {}),
    (GROUP, {"num_groups": None, "group_size": 2, "reduction_axes": (-1, 2, 1)}, X, {}),
    (GROUP, {"num_groups": 1, "use_scale": False}, X[:, 0, 0], {}),
    (GROUP, {}, (4 * X).astype(np.int32), {}),
    (INSTANCE, {"feature_axes": 1}, X.swapaxes(1, 3), {}),
    (INSTANCE, {"feature_axes": (-2, 2)}, X.reshape(4, 5, 2, 3, 3), {}),
    (INSTANCE, {"use_bias": False, "use_scale": False}, X[..., :4], {}),
]
ON_FLAX = [
    *((name, {"activation": "gelu"}, X, {"mask": MASK}) for name in NAMES),
    (BATCH, {"use_running_average": True, "activation": "relu"}, X, {}),
    (BATCH, {"activation": "relu6"}, X, {"use_running_average": True}),
    (BATCH, {"epsilon": np.array(0.5, np.float32)}, X, {}),
    (GROUP, {"reduction_axes": (2, 3), "activation": "leaky_relu"}, X, {}),
    (GROUP, {"promote_dtype": unpromoted, "dtype": jnp.float64}, X, {}),
    (GROUP, {}, X[:0], {}),
    (INSTANCE, {"feature_axes": (1, 3)}, X.reshape(4, 2, 15, 3), {}),
    (INSTANCE, {}, X + 1j * X[::-1], {}),
]


@pytest.mark.usefixtures("devices")
@pytest.mark.filterwarnings("ignore:scatter inputs")  # Flax's, for statistics in float64
@pytest.mark.parametrize(
    ("name", "options", "x", "arguments", "on_kernels"),
    [*((*case, True) for case in ON_KERNELS), *((*case, False) for case in ON_FLAX)],
)
def test_result_gradients_and_statistics_are_flax_s(name, options, x, arguments, on_kernels):
    ours, theirs = pair(name, **options)
    activation = ACTIVATIONS[options.get("activation")]

    def step(module, activate):
        graph, parameters, rest = nnx.split(module, nnx.Param, ...)

        def forward(parameters, x):
            module = nnx.merge(graph, parameters, rest, copy=True)
            return activate(module(x, **arguments), 0.01), nnx.state(module)

        y, pull_back, state = jax.vjp(forward, parameters, x, has_aux=True)
        gradients = pull_back(np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype))
        return y, state, gradients[0] if x.dtype == np.int32 else gradients

    # One program for both, since compiling is most of this test's time.
    traced = jax.jit(lambda: (step(ours, ACTIVATIONS[None]), step(theirs, activation))).trace()
    assert kernels_in(traced.jaxpr) == ({"norm", "norm_grad"} if on_kernels else set())
    assert_alike(*traced.lower().compile()())


@pytest.mark.usefixtures("devices")
@pytest.mark.parametrize(
    ("name", "options", "x"),
    [
        (BATCH, {"dtype": jnp.bfloat16}, X),
        (GROUP, {"param_dtype": jnp.bfloat16}, BF16),
        (GROUP, {"promote_dtype": unpromoted, "dtype": jnp.bfloat16}, BF16),
        (INSTANCE, {"dtype": jnp.float16}, X),
    ],
)
def test_sixteen_bits(name, options, x):
    """Flax rounds the terms of x's gradient one by one, so the formula judges the gradients."""
    ours, theirs = pair(name, activation="relu", **options)
    dy = X[::-1]

    def results(module, activate):
        # The mask hides nothing, and leads to Flax's code.
        ys = [activate(module(x, mask=mask)) for mask in (None, np.ones(x.shape, bool))]
        return ys, nnx.state(module)

    def loss(module, x):
        return (module(x) * dy).sum()

    def exact_loss(*arrays):
        return (formula(name[:-4].lower(), *arrays, activation="relu", eps=ours.epsilon) * dy).sum()

    def run(ours, theirs):
        parameters, dx = nnx.grad(loss, argnums=(0, 1))(nnx.clone(ours), x)
        wide = [jnp.float64(array) for array in (x, ours.scale[...], ours.bias[...])]
        found = [dx, parameters["scale"][...], parameters["bias"][...]]
        alike = results(ours, lambda y: y), results(theirs, nnx.relu)
        return alike, found, jax.grad(exact_loss, (0, 1, 2))(*wide)

    assert kernels_in(jax.make_jaxpr(lambda: nnx.clone(ours)(x))()) == {"norm"}
    alike, found, exact = nnx.jit(run)(ours, theirs)
    assert_alike(*alike)
    dtype = options.get("dtype", x.dtype)
    assert_close([np.asarray(gradient).astype(dtype) for gradient in found], exact)


@pytest.mark.usefixtures("devices")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_on_both_paths_against_the_formula(activation):
    options = {"activation": activation, "negative_slope": 0.25}
    module, _ = pair(BATCH, momentum=0.0, **options)
    module.scale[...] *= 3  # to reach both bends of ReLU6 and hardswish
    # With no momentum, inference then uses the statistics of this batch.
    found = nnx.jit(lambda module: (module(X), module(X, True)))(module)
    exact = jax.jit(lambda *arrays: formula("batch", *arrays, **options))(
        *(np.float64(array) for array in (X, module.scale[...], module.bias[...]))
    )
    assert_close(found, (exact, exact))


@pytest.mark.parametrize("name", NAMES)
def test_variables_load_both_ways(name):
    ours, theirs = pair(name, activation="relu")
    assert isinstance(ours, getattr(nnx, name))
    assert jax.tree.structure(nnx.state(ours)) == jax.tree.structure(nnx.state(theirs))
    for source, target in ((ours, theirs), (theirs, ours)):
        nnx.update(source, jax.tree.map(lambda array: array + 1, nnx.state(source)))
        saved = nnx.to_pure_dict(nnx.state(source))
        merged = nnx.merge(nnx.graphdef(target), nnx.state(source))
        state = nnx.state(target)
        nnx.replace_by_pure_dict(state, saved)
        nnx.update(target, state)
        for loaded in (merged, target):
            assert type(loaded) is type(target)
            np.testing.assert_equal(*jax.device_get((nnx.to_pure_dict(nnx.state(loaded)), saved)))


def test_eval_and_train_choose_the_path():
    module, _ = pair(BATCH)

    def kernels():
        return kernels_in(jax.make_jaxpr(lambda: nnx.clone(module)(X))())

    module.eval()
    assert not kernels()
    module.train()
    assert kernels() == {"norm"}


@pytest.mark.parametrize(
    ("name", "options", "inputs", "error", "message"),
    [
        (BATCH, {"activation": "tanh"}, {}, ValueError, "BatchNorm: activation must be one of"),
        (GROUP, {"activation": nnx.relu}, {}, ValueError, "activation must be one of"),
        (GROUP, {"negative_slope": X[0]}, {}, TypeError, "negative_slope must be a static number"),
        (GROUP, {"negative_slope": np.nan}, {}, ValueError, "negative_slope must be finite"),
        (INSTANCE, {"epsilon": -1.0}, {}, ValueError, "epsilon must not be negative"),
        (INSTANCE, {"num_features": 6.0}, {}, TypeError, "num_features must be a static integer"),
        (BATCH, {"num_features": -1}, {}, ValueError, "num_features must not be negative"),
        (BATCH, {"axis": 4}, {}, ValueError, "axis must be an axis of the shape"),
        (BATCH, {"use_running_average": None}, {}, ValueError, "use_running_average"),
        (GROUP, {"reduction_axes": (1, 7)}, {}, ValueError, "reduction_axes must be an axis"),
        (GROUP, {}, {"x": X[0, 0, 0]}, ValueError, "x must have a batch axis"),
        (INSTANCE, {"feature_axes": 0}, {}, ValueError, "feature_axes must not include the batch"),
        (BATCH, {}, {"x": [1.0]}, TypeError, "x must be an array, got list"),
        (GROUP, {}, {"mask": MASK[..., :1]}, ValueError, "mask must have x's 6 features"),
        (BATCH, {}, {"mask": [True]}, TypeError, "mask must be an array, got list"),
        (BATCH, {}, {"mask": MASK[..., 0]}, ValueError, "mask must broadcast to x's shape"),
        *(
            (name, {}, {"x": X[..., :4]}, ValueError, "x must have num_features=6")
            for name in NAMES
        ),
    ],
)
def test_bad_arguments_are_named(name, options, inputs, error, message):
    options = {"num_features": 6, "rngs": nnx.Rngs(0)} | options
    options |= {"num_groups": 2} if name == GROUP else {}
    with pytest.raises(error, match=message):
        getattr(ridgeline.flax, name)(**options)(**{"x": X} | inputs)


def test_a_missing_flax_says_what_to_install():
    program = "import sys, ridgeline; sys.modules['flax'] = None; ridgeline.flax"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: ridgeline.flax needs Flax" in done.stderr
    assert "ridgeline[flax]" in done.stderr
