"""Accelerates a model that is already in use, and perhaps wrapped or half way through a method."""

import atexit
import collections
import functools
import weakref
from typing import Any

from torch import nn

from ridgeline._accelerate import outermost, rules
from ridgeline._accelerate.model import is_taken, set_graphs, set_graphs_in_parts, take
from ridgeline._accelerate.report import explain_norms
from ridgeline._graphs.tally import Tally
from ridgeline._run import layout, summary
from ridgeline._run.options import Options
from ridgeline._torch import internals, saving

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_MOST_REGROUPINGS = 2
_say_once = functools.cache(summary.say)


def _unwrapped(model: nn.Module) -> nn.Module:
    inner = model.module if isinstance(model, _WRAPPERS) else internals.uncompiled(model)
    return model if inner is model else _unwrapped(inner)


def _report_graphs(name: str, tally: Tally) -> None:
    summary.say("\n".join(tally.lines(name)))


class Accelerator:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._counted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._regroupings: collections.Counter[type] = collections.Counter()

    def knows(self, module: nn.Module) -> bool:
        return module in self._seen and internals.COMPILED_CALL in vars(module)

    def is_throwaway(self, module: nn.Module) -> bool:
        """Whether it only regroups known layers, and is one of many, as `self.layers[:3]` is."""
        if module in self._seen or any(
            internals.parameters(part) and part not in self._seen for part in module.modules()
        ):
            return False
        self._regroupings[type(module)] += 1
        return self._regroupings[type(module)] > _MOST_REGROUPINGS

    def add(self, model: nn.Module, called: nn.Module | None = None) -> None:
        """`called` is about to run: the model itself, or the first of its parts."""
        inner, is_new = _unwrapped(model), model not in self._seen
        is_lazy = any(map(nn.parameter.is_lazy, nn.Module.parameters(model)))
        self.add_part(model)
        if is_lazy and is_new:  # its layers get their classes and weights in this call
            saving.await_next_call(model)
            return
        if self._options.graphs:
            self._add_graphs(inner, is_called=called in (None, model))
        if self._options.explain and any(map(is_taken, inner.modules())):
            self._explain(inner, model if called is model else None)

    def add_part(self, model: nn.Module) -> None:
        modules, inner = list(model.modules()), _unwrapped(model)
        self._seen.update(modules)
        if self._options.channels_last:
            layout.to_channels_last(inner)
        take(inner, {module for module in modules if rules.EXCLUDED in vars(module)})
        for module in modules:  # only now, since other threads' calls wait until then
            vars(module).setdefault(internals.COMPILED_CALL, None)
        taken = [module for module in modules if is_taken(module) and module not in self._counted]
        self._counted.update(taken)
        summary.note(type(inner).__name__, len(taken))

    def _explain(self, model: nn.Module, called: nn.Module | None) -> None:
        """After the call if it can be, since the fusions are known only then."""
        if called is None:
            _say_once(f"{type(model).__name__}: {explain_norms(model)}")
            return

        def call(*args: Any, **kwargs: Any) -> Any:
            vars(called)[internals.COMPILED_CALL] = None
            result = getattr(called, internals.CALL)(*args, **kwargs)
            self._explain(model, None)
            return result

        vars(called)[internals.COMPILED_CALL] = call

    def _add_graphs(self, model: nn.Module, is_called: bool) -> None:
        set_graphs(model, True)
        if not is_called:
            set_graphs_in_parts(model, True)
        for module in model.modules() if self._options.explain else ():
            if (replayer := outermost.replayer_of(module)) is not None:
                atexit.register(_report_graphs, type(module).__name__, replayer.tally)
