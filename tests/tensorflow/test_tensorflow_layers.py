"""The layers beside Keras's own."""

import itertools
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import ridgeline.tensorflow as rtf
from ridgeline._tensorflow import ops
from tensorflow_oracle import ridgeline_ops

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(1, 2, (32, 6, 6, 4)).astype(np.float32)
LABELS = (IMAGES[:, :3].mean((1, 2, 3)) > IMAGES[:, 3:].mean((1, 2, 3))).astype(np.int32)
BATCH, GROUP = "BatchNormalization", "GroupNormalization"


def assert_all_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        ours, theirs = (np.asarray(values).astype(np.float64) for values in (ours, theirs))
        scale = np.abs(theirs).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=False)


def step(layer, x, **arguments):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, **arguments)
    dy = tf.cast(IMAGES[-len(x) :], y.dtype)
    return [y, *tape.gradient(y, [x, *layer.trainable_weights], dy)]


@pytest.mark.parametrize(
    ("name", "options", "arguments", "on_kernels"),
    [
        *((BATCH, {"axis": axis}, {"training": True}, axis != 2) for axis in (-1, 0, 1, 2, 3)),
        (BATCH, {"momentum": 0.6, "epsilon": 0.5, "center": False}, {"training": True}, True),
        (BATCH, {"scale": False}, {"training": True}, True),
        (BATCH, {"dtype": "mixed_float16"}, {"training": True}, True),
        (BATCH, {"dtype": "bfloat16"}, {"training": True}, True),
        (BATCH, {}, {"training": False}, False),
        (BATCH, {}, {"training": True, "mask": tf.constant(IMAGES[:4, ..., 0] > 0)}, False),
        (BATCH, {"trainable": False}, {"training": True}, False),
        (BATCH, {"synchronized": True}, {"training": True}, False),
        (BATCH, {"renorm": True, "renorm_clipping": {"rmax": 1.5}}, {"training": True}, False),
        (BATCH, {"dtype": "float64"}, {"training": True}, False),
        *((GROUP, {"groups": 2, "axis": axis}, {}, axis != 2) for axis in (-1, 1, 2, 3)),
        (GROUP, {"groups": -1, "epsilon": 0.5, "center": False, "scale": False}, {}, True),
        (GROUP, {"groups": 1, "dtype": "mixed_bfloat16"}, {}, True),
        (GROUP, {"groups": 2, "dtype": "float64"}, {}, False),
    ],
)
def test_layer_matches_keras(name, options, arguments, on_kernels):
    ours, theirs = (getattr(module, name)(**options) for module in (rtf, keras.layers))
    x = tf.cast(IMAGES[:4], ours.compute_dtype)
    for layer in (ours, theirs):
        layer.build(x.shape)
        random = np.random.default_rng(1)
        layer.set_weights([random.uniform(0.5, 2, weight.shape) for weight in layer.weights])

    # In 16 bits the two may round to neighbouring values.
    tolerance = {"float16": 2**-10, "bfloat16": 2**-7}.get(ours.compute_dtype, 1e-5)
    assert_all_close(step(ours, x, **arguments), step(theirs, x, **arguments), tolerance)
    assert_all_close(ours.get_weights(), theirs.get_weights(), tolerance)
    graph = tf.function(lambda: ours(x, **arguments), autograph=False).get_concrete_function()
    assert bool(ridgeline_ops(graph)) == on_kernels


def cnn(layers, dtype="float32", jit_compile=False):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(IMAGES.shape[1:]),
            keras.layers.Conv2D(8, 3, use_bias=False, dtype=dtype),
            layers.BatchNormalization(momentum=0.8, dtype=dtype),
            keras.layers.ReLU(dtype=dtype),
            keras.layers.Conv2D(8, 3, dtype=dtype),
            layers.GroupNormalization(2, dtype=dtype),
            keras.layers.Flatten(dtype=dtype),
            keras.layers.Dense(2),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.05), loss, jit_compile=jit_compile, auto_scale_loss=False)
    return model


def fit(model):
    # The last batch is a short one.
    history = model.fit(IMAGES, LABELS, batch_size=12, epochs=4, shuffle=False, verbose=0).history
    assert history["loss"][-1] < 0.7 * history["loss"][0]
    return history["loss"]


@pytest.fixture(scope="module")
def reference():
    model = cnn(keras.layers)
    return model, fit(model)


@pytest.fixture(scope="module")
def trained():
    model = cnn(rtf)
    with mock.patch.object(ops, "run", wraps=ops.run) as run:
        losses = fit(model)
    called = {(call.args[0].kind, call.args[1]) for call in run.call_args_list}
    assert called == set(itertools.product(["batch", "group"], ["forward", "backward"]))
    return model, losses


def test_fit_matches_keras(trained, reference):
    np.testing.assert_allclose(trained[1], reference[1], rtol=1e-4)
    assert_all_close(trained[0].get_weights(), reference[0].get_weights(), 1e-4)


def test_fit_under_xla(reference):
    np.testing.assert_allclose(fit(cnn(rtf, jit_compile=True)), reference[1], rtol=1e-4)


def test_fit_in_mixed_precision():
    ours, theirs = (fit(cnn(layers, "mixed_float16")) for layers in (rtf, keras.layers))
    # A rounding that falls the other way is 2^-10 of a value, and twelve steps compound them.
    np.testing.assert_allclose(ours, theirs, rtol=12 * 2**-10)


def test_keras_file(trained, tmp_path):
    model, _ = trained
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [type(layer) for layer in loaded.layers] == [type(layer) for layer in model.layers]
    assert loaded.layers[1].momentum == 0.8
    np.testing.assert_array_equal(loaded(IMAGES), model(IMAGES))


def test_weight_files_go_both_ways(trained, reference, tmp_path):
    for (source, _), layers in ((trained, keras.layers), (reference, rtf)):
        source.save_weights(tmp_path / "model.weights.h5")
        target = cnn(layers)
        target.optimizer.build(target.trainable_weights)
        target.load_weights(tmp_path / "model.weights.h5")
        assert_all_close(target.get_weights(), source.get_weights(), 0)
        assert_all_close([target(IMAGES)], [source(IMAGES)])


def test_saved_model(trained, tmp_path):
    model, _ = trained
    model.export(str(tmp_path), verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert ridgeline_ops(loaded.serve.concrete_functions[0]) == {"GroupnormForward"}
    assert_all_close([loaded.serve(IMAGES)], [model(IMAGES)])
