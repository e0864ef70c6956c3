"""Keras's layers with another `call`. Weight files find a layer by its class's name."""

from typing import Any

import keras
import tensorflow as tf

from ridgeline._tensorflow import functions, ops
from ridgeline._tensorflow.plain import CHANNEL_AXIS, Norm


@keras.saving.register_keras_serializable(package="ridgeline")
class BatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """`keras.layers.BatchNormalization`, trained on Ridgeline's kernels."""

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        data_format = _kernel_format(inputs, self.axis, ("NHWC", "NCHW", "CHWN"))
        # Not every Keras 3 has renorm.
        special = mask is not None or self.synchronized or getattr(self, "renorm", False)
        if data_format is None or special or not (training and self.trainable):
            return super().call(inputs, training=training, mask=mask)

        norm = Norm("batch", self.epsilon, data_format)
        y, m, v = ops.run(norm, "forward", *_operands(self, norm, inputs))
        # Keras's momentum weighs the old value, and its moving variance is the biased one.
        for moving, batch in ((self.moving_mean, m), (self.moving_variance, v)):
            moving.assign(self.momentum * _float32(moving) + (1 - self.momentum) * batch)
        return tf.cast(y, self.compute_dtype)


@keras.saving.register_keras_serializable(package="ridgeline")
class GroupNormalization(keras.layers.GroupNormalization):  # type: ignore[misc]
    """`keras.layers.GroupNormalization` on Ridgeline's kernels."""

    def call(self, inputs: Any) -> Any:
        data_format = _kernel_format(inputs, self.axis, ("NHWC", "NCHW"))
        if data_format is None:
            return super().call(inputs)
        norm = Norm("group", self.epsilon, data_format, num_groups=self.groups)
        y, _, _ = ops.run(norm, "forward", *_operands(self, norm, inputs))
        return tf.cast(y, self.compute_dtype)


def _kernel_format(inputs: Any, axis: int, formats: tuple[str, ...]) -> str | None:
    """The first of `formats` with its channels at `axis`, or None if the kernels do not apply."""
    if keras.backend.backend() != "tensorflow" or not isinstance(inputs, tf.Tensor):
        return None
    rank = inputs.shape.rank
    if rank is None or rank < 2 or inputs.dtype not in ops.DTYPES or ops.in_xla():
        return None
    return next((name for name in formats if (CHANNEL_AXIS[name] - axis) % rank == 0), None)


def _operands(layer: keras.Layer, norm: Norm, inputs: tf.Tensor) -> list[tf.Tensor]:
    g = _float32(layer.gamma) if layer.scale else None
    b = _float32(layer.beta) if layer.center else None
    return functions.with_defaults(norm, inputs, g, b)


def _float32(variable: keras.Variable) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(variable), tf.float32)
