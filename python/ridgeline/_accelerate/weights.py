"""Decides which of a model's normalised weights are computed together."""

import inspect
import itertools

from torch import nn

from ridgeline._accelerate.install import (
    SCOPE,
    install,
    installed_methods,
    reachable_methods,
    uninstall,
)
from ridgeline._accelerate.known import EXCLUDED
from ridgeline._weight_norm import forms
from ridgeline._weight_norm.batching import ROSTER, Guard, Roster, Source


def enrol(model: nn.Module) -> None:
    """Gives the model a roster, or each of its parts if it is only a container."""
    if type(model).forward is nn.Module.forward:
        for child in model.children():
            enrol(child)
        return None
    guards: list[Guard] = []
    sources = list(dict.fromkeys(_collect(model, guards)))
    # The model's own hooks run before any layer asks.
    guards = [guard for guard in guards if guard[0] is not model]
    if len(sources) < 2:
        return dismiss(model)
    roster = vars(model).setdefault(ROSTER, Roster(sources, guards))
    roster.sources, roster.guards = sources, guards
    for module in model.modules():
        if any("checkpoint" in name.lower() for name in _names_in_methods(type(module))):
            inside = (forms.sources(inner).values() for inner in module.modules())
            roster.in_graph |= dict.fromkeys(itertools.chain(*inside), False)
    return install(model, [SCOPE])


def _names_in_methods(kind: type) -> set[str]:
    methods = (inspect.unwrap(getattr(kind, name)) for name in reachable_methods(kind))
    return {name for m in methods if inspect.isfunction(m) for name in m.__code__.co_names}


def _collect(module: nn.Module, guards: list[Guard]) -> list[Source]:
    if EXCLUDED in vars(module):
        return []
    # A write through `.data` leaves no trace, so code that might make one gets no batch.
    if "data" in _names_in_methods(type(module)):
        return []
    sources = list(forms.sources(module).values())
    for child in module.children():
        sources += _collect(child, guards)
    if sources:
        guards.append((module, len(forms.hooks(module)), sources))
    return sources


def dismiss(module: nn.Module) -> None:
    if vars(module).pop(ROSTER, None) is not None:
        uninstall(module, SCOPE)


def batched_sources(model: nn.Module) -> set[Source]:
    found: set[Source] = set()
    for module in model.modules():
        if SCOPE in installed_methods(module):
            found.update(vars(module)[ROSTER].safe_sources())
    return found
