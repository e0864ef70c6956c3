"""Files that the first release saved still load, and compute the same. Never write them again."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensorflow_oracle as oracle

SAMPLES = Path(__file__).parent / "samples"
SHAPE = (2, 4, 3)


@pytest.mark.parametrize("kind", oracle.KINDS)
def test_saved_model(kind):
    """Each function is `oracle.differentiate` with SiLU, which batch norm did not take."""
    tensors, arrays = oracle.operands(SHAPE)
    results = getattr(tf.saved_model.load(SAMPLES / "saved-model-1"), kind)(*tensors)
    expected = oracle.formula(kind, *arrays, None if kind == "batch" else "silu")
    oracle.assert_results(oracle.Results(*results), expected, "NCHW")


def test_keras_file():
    """A batch norm and then a group norm, with weights from the generator below."""
    model = keras.saving.load_model(SAMPLES / "model-1.keras")
    g, b, _, _, second_g, second_b = np.random.default_rng(1).uniform(0.5, 2, (6, 4))
    (x, *_), (x64, _, _, dy) = oracle.operands(SHAPE)
    hidden = oracle.formula("batch", x64, g, b, dy).y
    expected = oracle.formula("group", hidden, second_g, second_b, dy).y
    oracle.assert_close(model(x, training=True), expected)
