"""The layers' `activation`, on the kernels and on every path that runs Keras's own code."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import ridgeline.tensorflow as rtf
import tensorflow_oracle as oracle
from tensorflow_oracle import ACTIVATIONS, EPS, FORMATS, GROUPS, SLOPE

SHAPE = (3, 6, 5, 4)
NAMES = [name for name in ACTIVATIONS if name]
AXES = {"CHWN": 0, "NHWC": -1, "NCHW": 1}


def layer_of(kind, layers=rtf, **options):
    if kind == "batch":
        return layers.BatchNormalization(epsilon=EPS, **options)
    return layers.GroupNormalization(GROUPS, epsilon=EPS, **options)


def step(layer, x, dy, **arguments):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, **arguments)
    return oracle.Results(y, *tape.gradient(y, [x, layer.gamma, layer.beta], dy))


def build(layer, x, g, b):
    layer.build(x.shape)
    # Three times as wide, to reach both bends of ReLU6 and hardswish.
    layer.gamma.assign(3 * g.numpy())
    layer.beta.assign(b.numpy())
    return layer


def check_against_formula(kind, activation, data_format, policy="float32", xla=False):
    options = {"activation": activation, "negative_slope": SLOPE, "dtype": policy}
    layer = layer_of(kind, axis=AXES[data_format], **options)
    dtype = tf.as_dtype(layer.compute_dtype)
    (x, g, b, dy), (x64, _, b64, dy64) = oracle.operands(SHAPE, data_format, dtype)
    build(layer, x, g, b)
    run = tf.function(
        lambda x, dy: step(layer, x, dy, training=True), jit_compile=xla, autograph=False
    )
    expected = oracle.formula(kind, x64, np.float64(layer.gamma.numpy()), b64, dy64, activation)
    oracle.assert_results(run(x, dy), expected, data_format)
    if kind == "batch":
        oracle.assert_close(layer.moving_mean.value, 0.01 * x64.mean((0, 2, 3)))
        oracle.assert_close(layer.moving_variance.value, 0.99 + 0.01 * x64.var((0, 2, 3)))
    return oracle.op_types(run.get_concrete_function(x, dy))


@pytest.mark.parametrize(("index", "activation"), list(enumerate(NAMES)))
@pytest.mark.parametrize(("kind", "op"), [("batch", "ActivatedBatchnorm"), ("group", "Groupnorm")])
def test_the_kernels_apply_it(kind, op, index, activation):
    data_format = FORMATS[index % 3] if kind == "batch" else FORMATS[1 + index % 2]
    policy = ("float32", "mixed_float16", "mixed_bfloat16")[index // 2]
    used = check_against_formula(kind, activation, data_format, policy)
    assert {f"{op}Forward", f"{op}Backward"} <= used
    assert not used & {"Relu", "Relu6", "SelectV2", "Sigmoid", "Erf", "Erfc"}


@pytest.mark.parametrize(("kind", "activation"), [("batch", "hardswish"), ("group", "gelu")])
def test_under_xla(kind, activation):
    assert "Rsqrt" in check_against_formula(kind, activation, "NHWC", xla=True)


@pytest.mark.parametrize(
    ("kind", "activation", "options", "arguments"),
    [
        *(("batch", name, {}, {"training": False}) for name in NAMES),
        *(("group", name, {"dtype": "float64"}, {}) for name in NAMES),
        ("batch", "silu", {}, {"training": True, "mask": tf.eye(5, 4, [3]) == 0}),
        ("batch", "relu", {"trainable": False}, {"training": True}),
        ("batch", "gelu", {"synchronized": True}, {"training": True}),
        ("batch", "leaky_relu", {"renorm": True}, {"training": True}),
        ("batch", "hardswish", {"dtype": "mixed_bfloat16"}, {"training": False}),
        ("group", "relu6", {"axis": 2}, {}),
    ],
)
def test_it_follows_keras_s_own_code(kind, activation, options, arguments):
    ours = layer_of(kind, activation=activation, negative_slope=SLOPE, **options)
    theirs = layer_of(kind, keras.layers, **options)
    (x, g, b, _), _ = oracle.operands(SHAPE, "NHWC", tf.as_dtype(ours.compute_dtype))
    channels = x.shape[ours.axis]
    y, z = (build(each, x, g[:channels], b[:channels])(x, **arguments) for each in (ours, theirs))
    expected = ACTIVATIONS[activation](z.numpy().astype(np.float64))[0]
    assert y.dtype == z.dtype
    if y.dtype == tf.float64:
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-13)
    else:
        oracle.assert_close(y, expected)


@pytest.mark.parametrize("activation", NAMES)
def test_both_paths_have_the_same_gradient_at_zero(activation):
    """A scale that starts at zero, as is common in residual networks, puts every value there."""
    (x, _, _, dy), _ = oracle.operands(SHAPE, "NHWC")
    layer = layer_of("batch", activation=activation, gamma_initializer="zeros")
    fused, plain = (step(layer, x, dy, training=each).db for each in (True, False))
    oracle.assert_close(plain, fused.numpy())


def test_second_derivative_of_batch_norm():
    (x, g, b, dy), _ = oracle.operands(SHAPE, "NHWC")
    fused = build(layer_of("batch", activation="silu"), x, g, b)
    plain = build(layer_of("batch", activation="silu", synchronized=True), x, g, b)
    results = []
    for layer in (fused, plain):
        with tf.GradientTape() as tape:
            tape.watch(x)
            penalty = tf.reduce_sum(step(layer, x, dy, training=True).dx ** 2)
        results.append(tape.gradient(penalty, [x, layer.gamma, layer.beta]))
    for ours, theirs in zip(*results, strict=True):
        oracle.assert_close(ours, theirs.numpy())


def test_on_another_backend():
    program = f"""
import keras, numpy as np, ridgeline.tensorflow as rtf
x = np.linspace(-8, 8, 16, dtype="float32")[:, None]
for name in {NAMES}:
    layer = rtf.BatchNormalization(epsilon=0, activation=name, negative_slope={SLOPE})
    print(*np.ravel(layer(x)))
"""
    environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    expected = [ACTIVATIONS[name](np.linspace(-8, 8, 16))[0] for name in NAMES]
    oracle.assert_close(tf.constant(np.loadtxt(printed.splitlines(), "f")), np.array(expected))


def test_fit_save_and_export(tmp_path):
    (x, _, _, target), _ = oracle.operands(SHAPE, "NHWC")
    fused = [
        layer_of("batch", activation="leaky_relu", negative_slope=SLOPE),
        layer_of("group", activation="silu"),
    ]
    apart = [
        layer_of("batch", keras.layers),
        keras.layers.LeakyReLU(SLOPE),
        layer_of("group", keras.layers),
        keras.layers.Activation("silu"),
    ]
    ours, theirs = (keras.Sequential([keras.Input(x.shape[1:]), *each]) for each in (fused, apart))
    losses = []
    for model in (ours, theirs):
        model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=False)
        losses.append([model.train_on_batch(x, target) for _ in range(4)])
    np.testing.assert_allclose(*losses, rtol=1e-5)

    ours.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.layers[0].activation, loaded.layers[0].negative_slope) == ("leaky_relu", SLOPE)
    ours.export(str(tmp_path / "exported"), verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    for restored in (loaded, exported.serve):
        oracle.assert_close(restored(x), theirs(x).numpy())


@pytest.mark.parametrize("kind", ["batch", "group"])
def test_without_one_the_config_is_keras_s(kind):
    ours, theirs = (layer_of(kind, layers, name="norm") for layers in (rtf, keras.layers))
    assert ours.get_config() == theirs.get_config()


def test_a_subclass_keeps_its_own_activation():
    class Block(rtf.GroupNormalization):
        def __init__(self):
            super().__init__(GROUPS, epsilon=EPS)
            self.activation = "tanh"

        def call(self, inputs):
            return keras.activations.get(self.activation)(super().call(inputs))

    (x, *_), _ = oracle.operands(SHAPE, "NHWC")
    oracle.assert_close(Block()(x), np.tanh(layer_of("group")(x)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "tanh"}, ValueError, "activation must be None or one of .* got 'tanh'"),
        ({"activation": keras.activations.relu}, ValueError, "activation must be None or one of"),
        ({"negative_slope": "0.1"}, TypeError, "negative_slope must be a number"),
        ({"negative_slope": np.inf}, ValueError, "negative_slope must be finite"),
    ],
)
@pytest.mark.parametrize("kind", ["batch", "group"])
def test_bad_arguments_are_named(kind, options, error, message):
    with pytest.raises(error, match=message):
        layer_of(kind, **options)
