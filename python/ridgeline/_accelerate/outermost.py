"""What happens around a call of a whole model: a batch of weight norms, and a replay."""

from typing import Any

from torch import nn

from ridgeline._accelerate import weights
from ridgeline._graphs.replayer import Replayer
from ridgeline._torch import internals, native, saving
from ridgeline._weight_norm.batching import Batching

GRAPHS = "_ridgeline_graphs"
"""The attribute that holds a model's `Replayer`."""
NO_GRAPHS = "_ridgeline_no_graphs"
"""The one that says why it cannot have one."""


def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the inner part of `Module.__call__`. Hooks would miss a KeyboardInterrupt."""
    run, own = getattr(type(model), internals.CALL), model.__dict__
    if internals.in_compiled_code() or (saving.is_plain and internals.is_exporting()):
        return run(model, *args, **kwargs)
    if getattr(own.get(weights.PLAN), "is_batch", True):  # the first call makes a missing plan
        run = _run_with_batch
    if (replayer := own.get(GRAPHS)) is None:
        return run(model, *args, **kwargs)
    return replayer.call(run, model, args, kwargs)


def _run_with_batch(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    plain, plan = getattr(type(model), internals.CALL), weights.plan_of(model)
    if native is None or not plan.is_batch:
        return plain(model, *args, **kwargs)
    return native.call_batched(Batching(plan.safe_sources()), plain, (model, *args), kwargs)


def is_installed(module: nn.Module) -> bool:
    return getattr(vars(module).get(internals.CALL), "__func__", None) is call


def replayer_of(module: nn.Module) -> Replayer | None:
    return vars(module).get(GRAPHS)
