"""Keras's layers with another `call`. Weight files find a layer by its class's name."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ridgeline._tensorflow import functions, ops
from ridgeline._tensorflow.plain import CHANNEL_AXIS, Norm

# `plain.ACTIVATIONS` for every backend. Leaky ReLU and GELU are spelled out, since Keras's can
# have another gradient at 0, and a float32 constant in float64.
_ACTIVATIONS: dict[str, Callable[[Any, float], Any]] = {
    "relu": lambda z, _: keras.ops.relu(z),
    "leaky_relu": lambda z, slope: keras.ops.where(z <= 0, z * slope, z),
    "silu": lambda z, _: keras.ops.silu(z),
    "gelu": lambda z, _: 0.5 * z * (1 + keras.ops.erf(z * 0.5**0.5)),
    "relu6": lambda z, _: keras.ops.relu6(z),
    "hardswish": lambda z, _: z * keras.ops.relu6(z + 3) / 6,
}


class _Activated(keras.Layer):  # type: ignore[misc]
    """Adds `activation` and `negative_slope` to the arguments of the next base class."""

    _activates: bool
    activation: str
    negative_slope: float

    def __init__(
        self, *args: Any, activation: str | None = None, negative_slope: float = 0.01, **kwargs: Any
    ) -> None:
        functions.known_activation(activation)
        if not isinstance(negative_slope, numbers.Real):
            raise TypeError(f"negative_slope must be a number, got {negative_slope!r}")
        if not math.isfinite(negative_slope):
            raise ValueError(f"negative_slope must be finite, got {negative_slope}")
        super().__init__(*args, **kwargs)
        # Without an activation, the attributes and the config are Keras's. So a subclass can have
        # an `activation` of its own, which is not applied a second time.
        self._activates = activation is not None
        if activation is not None:
            self.activation, self.negative_slope = activation, float(negative_slope)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._fused_arguments()

    def _fused_arguments(self) -> dict[str, Any]:
        if not self._activates:
            return {}
        return {"activation": self.activation, "negative_slope": self.negative_slope}

    def _apply_activation(self, y: Any) -> Any:
        """For the result of Keras's own code. Like the kernels, it computes in float32 or wider."""
        if not self._activates:
            return y
        wide = y if self.compute_dtype == "float64" else keras.ops.cast(y, "float32")
        activated = _ACTIVATIONS[self.activation](wide, self.negative_slope)
        return keras.ops.cast(activated, self.compute_dtype)


@keras.saving.register_keras_serializable(package="ridgeline")
class BatchNormalization(_Activated, keras.layers.BatchNormalization):  # type: ignore[misc]
    """`keras.layers.BatchNormalization`, trained on Ridgeline's kernels, then `activation`."""

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        data_format = _kernel_format(inputs, self.axis, ("NHWC", "NCHW", "CHWN"))
        # Not every Keras 3 has renorm.
        special = mask is not None or self.synchronized or getattr(self, "renorm", False)
        if data_format is None or special or not (training and self.trainable):
            return self._apply_activation(super().call(inputs, training=training, mask=mask))

        norm = Norm("batch", self.epsilon, data_format, **self._fused_arguments())
        y, m, v = ops.run(norm, "forward", *_operands(self, norm, inputs))
        # Keras's momentum weighs the old value, and its moving variance is the biased one.
        for moving, batch in ((self.moving_mean, m), (self.moving_variance, v)):
            moving.assign(self.momentum * _float32(moving) + (1 - self.momentum) * batch)
        return tf.cast(y, self.compute_dtype)


@keras.saving.register_keras_serializable(package="ridgeline")
class GroupNormalization(_Activated, keras.layers.GroupNormalization):  # type: ignore[misc]
    """`keras.layers.GroupNormalization` on Ridgeline's kernels, then `activation`."""

    def call(self, inputs: Any) -> Any:
        data_format = _kernel_format(inputs, self.axis, ("NHWC", "NCHW"))
        if data_format is None:
            return self._apply_activation(super().call(inputs))
        norm = Norm(
            "group", self.epsilon, data_format, num_groups=self.groups, **self._fused_arguments()
        )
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
