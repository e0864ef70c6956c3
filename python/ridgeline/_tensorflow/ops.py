"""Loads the graph ops and registers their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import tensorflow as tf

from ridgeline._tensorflow import plain, shim
from ridgeline._tensorflow.plain import Norm, Triple

Direction = Literal["forward", "backward"]
DTYPES = (tf.float16, tf.bfloat16, tf.float32)

_LIBRARY = shim.load()
# By the start of the ops' names.
_ATTRIBUTES = {
    "batch": ("eps", "data_format"),
    "activated_batch": ("eps", "data_format", "activation", "negative_slope"),
    "instance": ("eps", "data_format", "activation", "negative_slope"),
    "group": ("eps", "data_format", "activation", "negative_slope", "num_groups"),
}


def in_xla() -> bool:
    """True while tracing for XLA, which cannot compile a custom op."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def run(norm: Norm, direction: Direction, *inputs: tf.Tensor) -> Triple:
    prefix = _prefix(norm)
    op = getattr(_LIBRARY, f"{prefix}norm_{direction}")
    return tuple(op(*inputs, **{name: getattr(norm, name) for name in _ATTRIBUTES[prefix]}))


def check(norm: Norm, direction: Direction, *inputs: tf.Tensor) -> None:
    """Raises what adding the op to a graph would. Plain ops would broadcast a wrong length."""
    with tf.Graph().as_default():
        run(norm, direction, *(tf.compat.v1.placeholder(t.dtype, t.shape) for t in inputs))


def pull_back(function: Callable[..., Any], inputs: list[tf.Tensor], gradients: Any) -> list[Any]:
    """The gradients of `function`'s inputs, given those of its outputs."""
    # A tensor that is passed twice needs a gradient for each place.
    inputs = [tf.identity(tensor) for tensor in inputs]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        outputs = function(*inputs)
    return tape.gradient(outputs, inputs, gradients, tf.UnconnectedGradients.ZERO)


def _prefix(norm: Norm) -> str:
    return "activated_batch" if norm.kind == "batch" and norm.activation != "none" else norm.kind


def _norm_of(prefix: str, op: tf.Operation) -> Norm:
    kind: Any = prefix.removeprefix("activated_")
    values = {name: op.get_attr(name) for name in _ATTRIBUTES[prefix]}
    attributes: Any = {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}
    return Norm(kind, **attributes)


def _forward_gradient(prefix: str, op: tf.Operation, dy: tf.Tensor, *_: tf.Tensor) -> Triple:
    """Ignores m and v, whose gradients arrive as zeros even when nothing uses them.

    `batchnorm_forward`, the one function that returns them, gives them a gradient of their own.
    """
    norm = _norm_of(prefix, op)
    x, g, b = op.inputs
    parameters = (g,) if _prefix(norm) == "batch" else (g, b)
    m, v = map(tf.stop_gradient, op.outputs[1:])
    return run(norm, "backward", _dense(dy, x), x, *parameters, m, v)


def _backward_gradient(prefix: str, op: tf.Operation, *gradients: tf.Tensor) -> list[Any]:
    """Takes m and v to be the statistics of x, so that what would reach them goes to x."""
    norm = _norm_of(prefix, op)

    def backward(dy: tf.Tensor, x: tf.Tensor, g: tf.Tensor, b: tf.Tensor = None) -> list[Any]:
        b = tf.zeros_like(g) if b is None else b
        return pull_back(partial(plain.forward, norm), [x, g, b], dy)

    dense = [_dense(*pair) for pair in zip(gradients, op.outputs, strict=True)]
    return [*pull_back(backward, list(op.inputs[:-2]), dense), None, None]


def _dense(gradient: Any, like: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(like) if gradient is None else tf.convert_to_tensor(gradient)


for _each in _ATTRIBUTES:
    _name = _each.title().replace("_", "")
    tf.RegisterGradient(f"{_name}normForward")(partial(_forward_gradient, _each))
    tf.RegisterGradient(f"{_name}normBackward")(partial(_backward_gradient, _each))
