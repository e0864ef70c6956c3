"""Runs a norm layer, PyTorch's or Ridgeline's, on the kernels.

bindings/torch/eager/layer.cpp follows this for the usual settings.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from ridgeline._activation import NO_ACTIVATION, Activation, activation_named
from ridgeline._norm import sync
from ridgeline._norm.options import BATCH, GROUP, INSTANCE, NOT_RUNNING, Operands, Options, Running
from ridgeline._norm.route import check_mask, run_norm, under_autocast
from ridgeline._torch import internals

Modulation = tuple[Tensor | None, Tensor | None]
"""A factor and then a term that follow the layer, each shaped (N, C, 1, ...)."""


class Built(torch.nn.Module):
    """The base of the layers in `ridgeline.nn`."""


def kind_of(layer_class: type) -> int:
    if issubclass(layer_class, internals.BatchNormBase):
        return BATCH
    return INSTANCE if issubclass(layer_class, internals.InstanceNormBase) else GROUP


def own_activation(layer: Any) -> Activation:
    if getattr(layer, "activation", None) is None:
        return NO_ACTIVATION
    return activation_named(layer.activation, getattr(layer, "negative_slope", 0.01))


def as_one_node(layer: torch.nn.Module, input: Any, second: Any, **keywords: Any) -> Any:
    """FX then treats the layer as it does PyTorch's."""
    arguments = (input,) if second is None else (input, second)
    given = {name: value for name, value in keywords.items() if value is not None}
    return input.tracer.create_proxy(
        "call_module", input.tracer.path_of_module(layer), arguments, given
    )


def forward(
    self: Any, input: Tensor, residual: Tensor | None = None, *, mask: Tensor | None = None
) -> Tensor:
    """That of the layers in `ridgeline.nn`."""
    if isinstance(input, torch.fx.Proxy):
        return as_one_node(self, input, residual, mask=mask)
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a Tensor, got {type(input).__name__}")
    return run(self, input, None, residual, own_activation(self), mask=mask)


def run(
    layer: Any,
    input: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    then: Activation,
    modulation: Modulation = (None, None),
    mask: Tensor | None = None,
) -> Tensor:
    kind, unbatched = kind_of(type(layer)), False
    if kind != GROUP:
        getattr(layer, internals.CHECK_RANK)(input)
    if kind == INSTANCE:
        unbatched = input.dim() == getattr(layer, internals.UNBATCHED_RANK)()
        _check_features(layer, input.shape[0 if unbatched else 1])
    if unbatched:
        input = input.unsqueeze(0)
        residual = None if residual is None else residual.unsqueeze(0)

    running, use_input_stats = _statistics_in_use(layer, kind)
    operands = Operands(input, *_parameters(layer, *modulation), residual, input_bias, then.slope)
    groups = layer.num_groups if kind == GROUP else 1
    options = Options(kind, groups, use_input_stats, layer.eps, then.code, then.negative_slope)
    if sync.synchronises(layer):
        check_mask(mask, options)
        operands = under_autocast(operands, options)
        return sync.normalise_together(*operands, running, options, mask, layer.process_group)
    output = run_norm(operands, running, options, mask)
    return output.squeeze(0) if unbatched else output


def _parameters(layer: Any, scale: Tensor | None, shift: Tensor | None) -> tuple[Any, Any]:
    """The weight and the bias, for each sample if there is a scale."""
    weight, bias = layer.weight, layer.bias
    if scale is None:
        return weight, bias
    scale = scale.flatten(1).to(torch.promote_types(scale.dtype, torch.float32))
    if shift is None:
        bias = None if bias is None else bias * scale
    else:
        bias = shift.flatten(1) if bias is None else torch.addcmul(shift.flatten(1), bias, scale)
    return scale if weight is None else weight * scale, bias


def _check_features(layer: Any, channels: int) -> None:
    if channels != layer.num_features:
        problem = f"input has {channels} channels, but num_features is {layer.num_features}"
        if layer.affine:
            raise ValueError(f"instance_norm: {problem}")
        warnings.warn(f"{problem}, which only an affine layer uses", stacklevel=4)


def _statistics_in_use(layer: Any, kind: int) -> tuple[Running, bool]:
    """The running statistics as this mode uses them, and whether it takes the input's."""
    if kind == GROUP:
        return NOT_RUNNING, True
    mean, var = layer.running_mean, layer.running_var
    if kind == INSTANCE:
        use_input_stats = layer.training or not layer.track_running_stats
        return Running(mean, var, None, layer.momentum or 0.0), use_input_stats
    if not layer.training:
        return Running(mean, var, None, 0.0), mean is None and var is None
    if not layer.track_running_stats:
        return NOT_RUNNING, True
    return Running(mean, var, layer.num_batches_tracked, layer.momentum), True
