"""What the layers of `ridgeline.nn` add to PyTorch's."""

import itertools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ridgeline._activation import NO_ACTIVATION, Activation, activation_named
from ridgeline._modules import attributes
from ridgeline._norm.options import (
    BATCH,
    GROUP,
    INSTANCE,
    NOT_RUNNING,
    Options,
    Running,
)
from ridgeline._norm.route import normalise

_TENSORS = ("weight", "bias", "running_mean", "running_var")


class Sighting(NamedTuple):
    """One way in which a layer has been called."""

    activation: int
    residual: bool
    input_bias: int
    """The number of its axes, or zero."""
    layout: str
    obstacle: str | None


def _noncontiguous_layout(input: Tensor) -> str:
    if input.dim() < 3:
        return "strided"
    batch, channel, *spatial = input.stride()
    longer = zip((batch, *spatial), (input.shape[0], *input.shape[2:]), strict=True)
    strides = [stride for stride, size in longer if size != 1]
    if channel == 1 and all(slower >= faster for slower, faster in itertools.pairwise(strides)):
        return "channels-last"
    return "CHWN" if batch == 1 else "strided"


class FusedNorm(nn.Module):
    # Class-level defaults, because `accelerate` changes a layer's class without running __init__.
    activation: str | None = None
    _ridgeline_swapped_from: type | None = None
    _sightings: set[tuple[Any, ...]] | None = None
    _tail: tuple[str, ...] = ()
    """The children that `forward` goes on to call, in another library's subclass."""

    def _set_activation(self, activation: str | None, negative_slope: float | Tensor) -> None:
        activation_named(activation, negative_slope)
        self.activation = activation
        self.negative_slope = negative_slope

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        activation = NO_ACTIVATION
        if self.activation is not None:
            activation = activation_named(self.activation, getattr(self, "negative_slope", 0.01))
        if isinstance(input, torch.fx.Proxy):  # stay one node, as PyTorch's layers do
            tracer: Any = input.tracer
            arguments = (input,) if residual is None else (input, residual)
            return tracer.create_proxy("call_module", tracer.path_of_module(self), arguments, {})
        if not isinstance(input, Tensor):
            raise TypeError(f"input must be a Tensor, got {type(input).__name__}")
        return self._fused(input, None, residual, activation, None)

    _known_forward: Any = forward

    def _fused(
        self,
        input: Tensor,
        input_bias: Tensor | None,
        residual: Tensor | None,
        activation: Activation,
        obstacle: str | None,
    ) -> Tensor:
        layout = "channels-first" if input.is_contiguous() else _noncontiguous_layout(input)
        if layout in ("CHWN", "strided") and self._ridgeline_swapped_from is not None:
            input = input.contiguous()  # the model may rely on PyTorch's contiguous result
        output = self._normalise(input, input_bias, residual, activation)
        if not torch.compiler.is_compiling() and self._sightings is not None:
            axes = 0 if input_bias is None else input_bias.dim()
            self._sightings.add((activation.code, residual is not None, axes, layout, obstacle))
        return output

    def _has_batch_axis(self, input: Tensor) -> bool:
        return True

    def _takes_input_bias(self, input: Tensor) -> bool:
        return self._has_batch_axis(input)

    def _normalise(
        self, input: Tensor, input_bias: Tensor | None, residual: Tensor | None, then: Activation
    ) -> Tensor:
        raise NotImplementedError

    def __prepare_scriptable__(self) -> nn.Module:
        raise RuntimeError(
            "TorchScript cannot compile Ridgeline's layers: call ridgeline.restore(model) first"
        )

    def extra_repr(self) -> str:
        text = super().extra_repr()
        if self.activation is not None:
            text += f", activation={self.activation!r}"
        if self.activation == "leaky_relu":
            slope = getattr(self, "negative_slope", 0.01)
            shown = f"Tensor{list(slope.shape)}" if isinstance(slope, Tensor) else slope
            text += f", negative_slope={shown}"
        return text


class FusedInstanceNorm(FusedNorm, nn.modules.instancenorm._InstanceNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float | Tensor = 0.01,
        **newer: Any,
    ) -> None:
        arguments: Any = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*arguments, **newer)
        self._set_activation(activation, negative_slope)

    def _has_batch_axis(self, input: Tensor) -> bool:
        return input.dim() != self._get_no_batch_dim()

    def _normalise(
        self, input: Tensor, input_bias: Tensor | None, residual: Tensor | None, then: Activation
    ) -> Tensor:
        self._check_input_dim(input)
        unbatched = not self._has_batch_axis(input)
        if unbatched:
            input = input.unsqueeze(0)
            residual = None if residual is None else residual.unsqueeze(0)
        if input.shape[1] != self.num_features:
            problem = (
                f"input has {input.shape[1]} channels, but num_features is {self.num_features}"
            )
            if self.affine:
                raise ValueError(f"instance_norm: {problem}")
            warnings.warn(f"{problem}, which only an affine layer uses", stacklevel=3)

        use_input_stats = self.training or not self.track_running_stats
        weight, bias, mean, var = attributes(self, *_TENSORS)
        running = Running(mean, var, None, self.momentum or 0.0)
        options = Options(INSTANCE, 1, use_input_stats, self.eps, then.code, then.negative_slope)
        output = normalise(input, weight, bias, residual, input_bias, then.slope, running, options)
        return output.squeeze(0) if unbatched else output


class FusedBatchNorm(FusedNorm, nn.modules.batchnorm._BatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float | Tensor = 0.01,
        **newer: Any,
    ) -> None:
        arguments = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*arguments, **newer)
        self._set_activation(activation, negative_slope)

    def _tensors_in_use(self) -> tuple[Tensor | None, Tensor | None, Running]:
        """The weight, the bias, and the running statistics as this mode uses them."""
        if not self.training:
            weight, bias, mean, var = attributes(self, *_TENSORS)
            return weight, bias, Running(mean, var, None, 0.0)
        if not self.track_running_stats:
            return self.weight, self.bias, NOT_RUNNING
        weight, bias, mean, var, batches = attributes(self, *_TENSORS, "num_batches_tracked")
        return weight, bias, Running(mean, var, batches, self.momentum)

    def _normalise(
        self, input: Tensor, input_bias: Tensor | None, residual: Tensor | None, then: Activation
    ) -> Tensor:
        self._check_input_dim(input)
        weight, bias, running = self._tensors_in_use()
        use_input_stats = self.training or (running.mean is None and running.var is None)
        options = Options(BATCH, 1, use_input_stats, self.eps, then.code, then.negative_slope)
        return normalise(input, weight, bias, residual, input_bias, then.slope, running, options)


class FusedGroupNorm(FusedNorm, nn.GroupNorm):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float | Tensor = 0.01,
        **newer: Any,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **newer)
        self._set_activation(activation, negative_slope)

    def _normalise(
        self, input: Tensor, input_bias: Tensor | None, residual: Tensor | None, then: Activation
    ) -> Tensor:
        options = Options(GROUP, self.num_groups, True, self.eps, then.code, then.negative_slope)
        weight, bias = attributes(self, "weight", "bias")
        return normalise(
            input, weight, bias, residual, input_bias, then.slope, NOT_RUNNING, options
        )
