"""Puts weight norm on a layer, and takes it off."""

from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm as TorchHook

from ridgeline._torch import internals
from ridgeline._torch.models import check_model
from ridgeline._weight_norm import forms, plain
from ridgeline._weight_norm.route import dim_code

Layer = TypeVar("Layer", bound=nn.Module)


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Replaces the parameter `name` by `name_g` and `name_v`, from which it is computed when read.

    `dim=None` and `dim=-1` take one norm of the whole tensor. Checkpoints of both of PyTorch's
    forms load.
    """
    check_model("weight_norm", module, "module")
    weight = internals.parameters(module).get(name)
    if name in forms.names(module):
        raise ValueError(f"weight_norm: {name!r} already has weight norm")
    if weight is None or nn.parameter.is_lazy(weight):
        raise ValueError(f"weight_norm: name must be an initialised parameter, got {name!r}")
    if parametrize.is_parametrized(module) or any(hasattr(module, name + s) for s in ("_g", "_v")):
        raise ValueError(f"weight_norm: module must have no parametrizations, {name}_g or {name}_v")
    dim = dim_code(dim)
    if dim != -1 and not -weight.dim() <= dim < weight.dim():
        shape = tuple(weight.shape)
        raise ValueError(f"weight_norm: dim must be an axis of {name}, {shape}, got {dim}")

    norms = plain.Slices(weight.detach(), dim).norm.to(weight.dtype)
    del internals.parameters(module)[name]
    for suffix, value in (("_g", norms.reshape(()) if dim == -1 else norms), ("_v", weight.data)):
        module.register_parameter(name + suffix, nn.Parameter(value, weight.requires_grad))
    module.register_forward_pre_hook(TorchHook(name, dim))
    vars(module)[forms.BUILT] = True
    forms.take_over(module)
    return module


def remove_weight_norm(module: Layer, name: str = "weight") -> Layer:
    """Makes `name` a plain parameter with its present value. Works on PyTorch's two forms too."""
    check_model("remove_weight_norm", module, "module")
    _check_removable("remove_weight_norm", module, name)
    # First, since removal from PyTorch's class would break any copies of the layer.
    forms.take_over(module)
    if chain := forms.chains(module).get(name):
        trainable = any(parameter.requires_grad for parameter in chain.parameters())
        parametrize.remove_parametrizations(module, name)
    else:
        trainable = any(getattr(module, name + suffix).requires_grad for suffix in ("_g", "_v"))
        nn.utils.remove_weight_norm(module, name)
    value = getattr(module, name).detach()
    delattr(module, name)  # PyTorch leaves a buffer or a parameter, depending on the grad mode
    with torch.inference_mode(False):
        module.register_parameter(name, nn.Parameter(value.clone(), trainable))
    if not forms.names(module):
        forms.give_back(module)
        forms.drop_loaders(vars(module))
        vars(module).pop(forms.BUILT, None)
    return module


def remove_all(model: nn.Module) -> None:
    weights = [(module, name) for _, module, name in forms.each_weight(model)]
    for module, name in weights:
        _check_removable("fold_weight_norms", module, name)
    for module, name in weights:
        remove_weight_norm(module, name)


def _check_removable(function: str, module: nn.Module, name: str) -> None:
    if name not in forms.names(module):
        raise ValueError(f"{function}: name must have weight norm, got {name!r}")
    for part in (f"{name}_g", f"{name}_v") if name in forms.hooks(module) else ():
        if part not in internals.parameters(module):
            raise ValueError(f"{function}: {part} must be a plain parameter; is it pruned?")
