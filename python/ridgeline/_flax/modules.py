"""Flax's modules with another `__call__`. They add no variable, so state loads both ways."""

import math
import numbers
from typing import Any

import jax
from flax import nnx

import ridgeline.jax
from ridgeline._flax import calls
from ridgeline._jax import arguments
from ridgeline._jax.norm import ACTIVATIONS, wide_dtype


class _Activated(nnx.Module):
    """Adds `activation` and `negative_slope` to the arguments of the next base class."""

    epsilon: float

    def __init__(
        self,
        num_features: int,
        *args: Any,
        activation: str | None = None,
        negative_slope: float = 0.01,
        **kwargs: Any,
    ) -> None:
        op = type(self).__name__
        if arguments.integer(op, "num_features", num_features) < 0:
            raise ValueError(f"{op}: num_features must not be negative, got {num_features}")
        arguments.check_activation(op, activation)
        self.activation = activation
        self.negative_slope = arguments.number(op, "negative_slope", negative_slope)
        super().__init__(num_features, *args, **kwargs)  # type: ignore[call-arg]
        epsilon = self.epsilon
        if isinstance(epsilon, numbers.Real) and arguments.number(op, "epsilon", epsilon) < 0:
            raise ValueError(f"{op}: epsilon must not be negative, got {epsilon}")

    def _kernel_options(self) -> dict[str, Any]:
        return {
            "eps": self.epsilon,
            "activation": self.activation,
            "negative_slope": self.negative_slope,
        }

    def _apply_activation(self, y: jax.Array) -> jax.Array:
        """For the result of Flax's own code. Like the kernels, it computes in float32 or wider."""
        if self.activation is None:
            return y
        activate = ACTIVATIONS[self.activation]
        return activate(y.astype(wide_dtype(y)), self.negative_slope).astype(y.dtype)


class BatchNorm(_Activated, nnx.BatchNorm):
    """`nnx.BatchNorm`, trained on Ridgeline's kernels, then `activation`."""

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        calls.check_input("BatchNorm", x, mask)
        axes = calls.sorted_axes("BatchNorm", "axis", self.axis, x)
        calls.check_features("BatchNorm", x, axes, self.num_features)
        frozen = self.use_running_average if use_running_average is None else use_running_average
        operands = None
        # If neither the call nor the module chooses, Flax raises the error.
        if frozen is not None and not frozen and len(axes) == 1:
            operands = calls.kernel_operands(self, x, mask, self.mean, self.var)
        if operands is None:
            return self._apply_activation(super().__call__(x, use_running_average, mask=mask))

        x, scale, bias = operands
        # The axis in front lets a single vector of features through.
        y, mean, variance = ridgeline.jax.batch_norm(
            x[None], scale, bias, channel_axis=axes[0] + 1, **self._kernel_options()
        )
        # Flax's momentum weighs the old value, and its running variance is the biased one.
        for running, batch in ((self.mean, mean), (self.var, variance)):
            old = running[...]
            average = self.momentum * old + (1 - self.momentum) * batch
            running[...] = jax.lax.stop_gradient(average).astype(old.dtype)
        return y.reshape(x.shape)


class GroupNorm(_Activated, nnx.GroupNorm):
    """`nnx.GroupNorm` on Ridgeline's kernels, then `activation`."""

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        calls.check_input("GroupNorm", x, mask)
        if x.ndim < 2:
            raise ValueError(
                f"GroupNorm: x must have a batch axis and a feature axis, got {x.shape}"
            )
        calls.check_features("GroupNorm", x, [x.ndim - 1], self.num_groups * self.group_size)
        if mask is not None and mask.shape[-1:] != x.shape[-1:]:
            raise ValueError(
                f"GroupNorm: mask must have x's {x.shape[-1]} features, got the shape {mask.shape}"
            )
        axes = all_but_batch = list(range(1, x.ndim))
        if self.reduction_axes is not None:
            axes = calls.sorted_axes("GroupNorm", "reduction_axes", self.reduction_axes, x)
        operands = calls.kernel_operands(self, x, mask) if axes == all_but_batch else None
        if operands is None:
            return self._apply_activation(super().__call__(x, mask=mask))

        x, scale, bias = operands
        return ridgeline.jax.group_norm(x, self.num_groups, scale, bias, **self._kernel_options())


class InstanceNorm(_Activated, nnx.InstanceNorm):
    """`nnx.InstanceNorm` on Ridgeline's kernels, then `activation`."""

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        calls.check_input("InstanceNorm", x, mask)
        axes = calls.sorted_axes("InstanceNorm", "feature_axes", self.feature_axes, x)
        if 0 in axes:
            raise ValueError(
                f"InstanceNorm: feature_axes must not include the batch axis, got "
                f"{self.feature_axes} for the shape {x.shape}"
            )
        # Without parameters, Flax takes any number of features.
        if self.scale is not None or self.bias is not None:
            calls.check_features("InstanceNorm", x, axes, self.num_features)
        adjacent = bool(axes) and axes[-1] - axes[0] + 1 == len(axes)
        operands = calls.kernel_operands(self, x, mask) if adjacent else None
        if operands is None:
            return self._apply_activation(super().__call__(x, mask=mask))

        x, scale, bias = operands
        first, end = axes[0], axes[-1] + 1
        merged = x.reshape(*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])
        y = ridgeline.jax.instance_norm(
            merged, scale, bias, channel_axis=first, **self._kernel_options()
        )
        return y.reshape(x.shape)
