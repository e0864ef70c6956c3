"""Walks a model, and decides which modules to change."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from ridgeline._accelerate import known
from ridgeline._accelerate.install import install, uninstall
from ridgeline._accelerate.swap import is_norm, swap, unswap
from ridgeline._accelerate.weights import dismiss, enrol
from ridgeline._norm.layer import FusedNorm
from ridgeline._torch import Model, check_model, excluded_modules
from ridgeline._weight_norm import forms
from ridgeline._weight_norm.layers import BUILT


def accelerate(
    model: Model, *, memory_format: torch.memory_format | None = None, exclude: Iterable[str] = ()
) -> Model:
    """Swaps the model's norms for Ridgeline's, in place, and fuses their neighbours where safe.

    Weight norms are taken over too, and computed together.

    The model keeps its class, `state_dict` keys, parameters, hooks and results. `memory_format`
    converts it as `model.to` does. The modules named in `exclude`, as `named_modules` names them,
    are left alone with all that they contain.
    """
    check_model("accelerate", model)
    excluded = excluded_modules("accelerate", model, exclude)
    if memory_format is not None:
        _convert(model, memory_format)
    known.learn_foreign_layers()
    for module in excluded:
        _restore(module)
        vars(module)[known.EXCLUDED] = True
    modules = [module for module in model.modules() if module not in excluded]
    for module in modules:
        vars(module).pop(known.EXCLUDED, None)
        if is_norm(module):
            swap(module)
        forms.take_over(module)
    for module in modules:
        if not is_norm(module) and _may_fuse(module):
            install(module)
    enrol(model)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place. Layers that were built from `ridgeline.nn` stay."""
    check_model("restore", model)
    for module in model.modules():
        _restore(module)
    return model


def callable_children(module: nn.Module) -> Iterator[nn.Module]:
    """The children, with lists and dicts opened: they have no `forward`, so the owner calls in."""
    for child in module._modules.values():
        if child is not None and type(child).forward is nn.Module.forward:
            yield from callable_children(child)
        elif child is not None:
            yield child


def _may_fuse(module: nn.Module) -> bool:
    """A guess. A wrong one costs a fusion or a needless rewrite, never a result."""
    children = list(callable_children(module))
    if any(_has_norm_at(-1, child) for child in children):
        return True
    return any(map(known.is_biased_convolution, children)) and any(
        isinstance(child, nn.Sequential) and _has_norm_at(0, child) for child in children
    )


def _has_norm_at(end: int, module: nn.Module) -> bool:
    if isinstance(module, FusedNorm):
        return True
    transparent = (nn.Identity, *known.DROPOUTS)
    children = [child for child in callable_children(module) if not isinstance(child, transparent)]
    return bool(children) and _has_norm_at(end, children[end])


def _restore(module: nn.Module) -> None:
    vars(module).pop(known.EXCLUDED, None)
    vars(module).pop(known.WAS_HOOKED, None)
    dismiss(module)
    uninstall(module)
    if BUILT not in vars(module):
        forms.give_back(module)
    unswap(module)


def _convert(model: nn.Module, memory_format: torch.memory_format) -> None:
    if not isinstance(memory_format, torch.memory_format):
        raise TypeError(
            f"accelerate: memory_format must be a torch.memory_format, got {memory_format!r}"
        )
    # `model.to` would stop halfway at a tensor of the other rank.
    misfit = {torch.channels_last: 5, torch.channels_last_3d: 4}.get(memory_format)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not nn.parameter.is_lazy(tensor) and tensor.dim() == misfit:
            raise ValueError(
                f"accelerate: memory_format {memory_format} does not fit {name}, which has"
                f" {misfit} axes"
            )
    model.to(memory_format=memory_format)  # type: ignore[call-overload]
