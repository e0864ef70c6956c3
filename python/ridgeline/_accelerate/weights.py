"""Decides which of a model's normalised weights are computed together."""

import inspect
import weakref

from torch import nn

from ridgeline._accelerate.rules import CALL_GUARDS, EXCLUDED, guards_hold
from ridgeline._accelerate.source import reachable_methods
from ridgeline._torch import internals, native
from ridgeline._weight_norm import forms
from ridgeline._weight_norm.batching import Source

PLAN = "_ridgeline_weight_norms"
_ANY_MODULE = nn.Module()
_Sources = list[weakref.ref[Source]]


class Plan:
    """A model's sources in their likely order. It keeps no layer alive that the model drops."""

    def __init__(self, model: nn.Module) -> None:
        self.holders: list[tuple[weakref.ref[nn.Module], int, _Sources]] = []
        """A module, the number of its weight norm hooks, and the sources inside it."""
        self.sources = list(dict.fromkeys(self._collect(model)))
        self.is_batch = len(self.sources) > 1
        # The model's own hooks run before any layer asks.
        self.holders = [holder for holder in self.holders if holder[0]() is not model]

    def _collect(self, module: nn.Module) -> _Sources:
        names = _names_in_methods(type(module))
        # A write through `.data` leaves no trace, so code that might make one gets no batch.
        if EXCLUDED in vars(module) or "data" in names:
            return []
        sources = [weakref.ref(source) for source in forms.sources(module).values()]
        for child in module.children():
            sources += self._collect(child)
        if sources:
            self.holders.append((weakref.ref(module), len(forms.hooks(module)), sources))
        if any("checkpoint" in name.lower() for name in names):
            for source in _alive(sources):
                source.in_graph = False
        return sources

    def safe_sources(self) -> list[Source]:
        if native is None or internals.has_global_forward_hooks() or forms.is_patched():
            return []
        if not guards_hold(CALL_GUARDS, _ANY_MODULE):  # a batch skips the parametrizations' calls
            return []
        unsafe: set[weakref.ref[Source]] = set()
        for reference, allowed, sources in self.holders:
            if (module := reference()) is not None:
                own = module.__dict__
                before, after = own[internals.FORWARD_PRE_HOOKS], own[internals.FORWARD_HOOKS]
                # A hook that runs between two layers may write to any later one.
                if after and len(after) > (forms.HOLDING in own):
                    return []
                # This one may move, gather or rewrite parameters just before they are used.
                if len(before) > allowed:
                    unsafe.update(sources)
        return _alive([s for s in self.sources if s not in unsafe] if unsafe else self.sources)


def _alive(sources: _Sources) -> list[Source]:
    return [source for reference in sources if (source := reference()) is not None]


def _names_in_methods(kind: type) -> set[str]:
    methods = (inspect.getattr_static(kind, name, None) for name in reachable_methods(kind))
    functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    return {name for f in functions if inspect.isfunction(f) for name in f.__code__.co_names}


def plan_of(model: nn.Module) -> Plan:
    """A copy of a model makes its own at its first call."""
    if not isinstance(plan := vars(model).get(PLAN), Plan):
        plan = vars(model)[PLAN] = Plan(model)
    return plan
