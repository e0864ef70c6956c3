"""Accelerates a model that is already in use, and perhaps wrapped or half way through a method."""

import atexit
import gc
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline._accelerate import outermost, rules
from ridgeline._accelerate.model import convert, is_taken, set_graphs, set_graphs_in_parts, take
from ridgeline._accelerate.report import explain_norms
from ridgeline._graphs.replayer import Tally
from ridgeline._run import summary
from ridgeline._run.options import Options
from ridgeline._torch import internals

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def _unwrapped(model: nn.Module) -> nn.Module:
    inner = model.module if isinstance(model, _WRAPPERS) else internals.uncompiled(model)
    return model if inner is model else _unwrapped(inner)


def _to_channels_last(model: nn.Module) -> None:
    parameters = {p for p in model.parameters() if not nn.parameter.is_lazy(p)}
    # A first call may be a validation in inference mode, whose new tensors could never be trained.
    with torch.inference_mode(any(p.is_inference() for p in parameters)), torch.no_grad():
        convert(model, torch.channels_last)
        parameters = {p for p in parameters if p.dim() in (4, 5)}
        # A fused optimiser needs the state that it has loaded to be laid out like the parameters.
        for each in gc.get_objects() if parameters else ():
            if issubclass(type(each), torch.optim.Optimizer):
                for parameter in parameters.intersection(getattr(each, "state", ())):
                    _lay_out_like(parameter, each.state[parameter])


def _lay_out_like(parameter: Tensor, state: dict[str, Any]) -> None:
    for name, value in state.items():
        if isinstance(value, Tensor) and value.shape == parameter.shape:
            like = torch.empty_like(parameter, dtype=value.dtype, device=value.device)
            state[name] = like.copy_(value)


def _report_graphs(name: str, tally: Tally) -> None:
    summary.say("\n".join(tally.lines(name)))


def _explain_after_call(model: nn.Module, called: nn.Module) -> None:
    """The fusions are known only then."""

    def call(*args: Any, **kwargs: Any) -> Any:
        vars(called)[internals.COMPILED_CALL] = None
        try:
            return getattr(called, internals.CALL)(*args, **kwargs)
        finally:
            _explain(model)

    vars(called)[internals.COMPILED_CALL] = call


def _explain(model: nn.Module) -> None:
    summary.say(f"{type(model).__name__}: {explain_norms(model)}")


class Accelerator:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._counted: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def knows(self, module: nn.Module) -> bool:
        return module in self._seen and internals.COMPILED_CALL in vars(module)

    def add(self, model: nn.Module, called: nn.Module | None = None) -> None:
        """`called` is about to run: the model itself, or the first of its parts."""
        inner, is_new = _unwrapped(model), model not in self._seen
        is_lazy = any(map(nn.parameter.is_lazy, model.parameters()))
        self.add_part(model)
        if is_lazy and is_new:  # its layers get their classes and weights in this call
            del vars(model)[internals.COMPILED_CALL]
            return
        if self._options.graphs:
            self._add_graphs(inner, is_called=called in (None, model))
        if self._options.explain and any(map(is_taken, inner.modules())):
            _explain_after_call(inner, called) if called is model else _explain(inner)

    def add_part(self, model: nn.Module) -> None:
        modules, inner = list(model.modules()), _unwrapped(model)
        is_new = inner not in self._seen
        self._seen.update(modules)
        for module in modules:
            vars(module).setdefault(internals.COMPILED_CALL, None)
        try:
            if self._options.channels_last:
                _to_channels_last(inner)
            take(inner, {module for module in modules if rules.EXCLUDED in vars(module)})
        except Exception as error:  # the program must go on
            summary.note(type(inner).__name__, 0, repr(error))
            return
        taken = [module for module in modules if is_taken(module) and module not in self._counted]
        self._counted.update(taken)
        if taken or is_new:
            summary.note(type(inner).__name__, len(taken))

    def _add_graphs(self, model: nn.Module, is_called: bool) -> None:
        set_graphs(model, True)
        if not is_called:
            set_graphs_in_parts(model, True)
        for module in model.modules() if self._options.explain else ():
            if (replayer := outermost.replayer_of(module)) is not None:
                atexit.register(_report_graphs, type(module).__name__, replayer.tally)
