"""Converts a model that is already in use to channels-last."""

import gc
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline._accelerate.model import convert


def _must_stay(parameter: Tensor) -> bool:
    """Whether other code counts on its memory, as FSDP and processes that share it do."""
    return type(parameter) is not nn.Parameter or (parameter.is_cpu and parameter.is_shared())


def to_channels_last(model: nn.Module) -> None:
    parameters = [p for p in nn.Module.parameters(model) if not nn.parameter.is_lazy(p)]
    if any(map(_must_stay, parameters)):
        return
    strides = {parameter: parameter.stride() for parameter in parameters}
    # A first call may be a validation in inference mode, whose new tensors could never be trained.
    with torch.inference_mode(any(p.is_inference() for p in parameters)), torch.no_grad():
        convert(model, torch.channels_last)
        changed = {parameter for parameter, old in strides.items() if parameter.stride() != old}
        # A fused optimiser needs the state that it has loaded to be laid out like the parameters.
        for each in gc.get_objects() if changed else ():
            if issubclass(type(each), torch.optim.Optimizer):
                for parameter in changed.intersection(getattr(each, "state", ())):
                    _lay_out_like(parameter, each.state[parameter])


def _lay_out_like(parameter: Tensor, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if isinstance(value, Tensor) and value.shape == parameter.shape:
            like = torch.empty_like(parameter, dtype=value.dtype, device=value.device)
            state[name] = like.copy_(value)
