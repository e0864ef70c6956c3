"""Finds the modules whose calls do more than their `forward`, which a replay would skip."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ridgeline._torch import internals
from ridgeline._torch.models import place_of
from ridgeline._weight_norm import forms

_COLLECTING = "transformers.utils.output_capturing"
"""It gathers hidden states by hooks that stay on the model, and only add to the call's result."""


def _collector() -> Any:
    return getattr(sys.modules.get(_COLLECTING), "_active_collector", None)


def is_being_collected() -> bool:
    """Whether a model around this one wants the results of those hooks."""
    return (collector := _collector()) is not None and bool(collector.get())


def _is_harmless(number: object, hook: Any) -> bool:
    is_ours = type(hook) is forms.Hook or number == forms.HOLDING
    return is_ours or (getattr(hook, "__module__", "") == _COLLECTING and _collector() is not None)


def _is_compiled(module: nn.Module) -> bool:
    return (
        internals.is_scripted(module)
        or internals.is_compiled_in_place(module)
        or internals.uncompiled(module) is not module
    )


def obstacle_in(
    modules: Iterable[tuple[str, nn.Module]],
) -> tuple[str, Callable[[], bool] | None] | None:
    """A reason, and a quick test of whether it still holds if there is one."""
    for name, module in modules:
        if _is_compiled(module):
            return f"{name or 'it'} is compiled", None
        for hooks in internals.forward_hooks(module):
            for number, hook in hooks.items():
                if not _is_harmless(number, hook):
                    reason = f"{name or 'it'} has a hook ({place_of(getattr(hook, 'func', hook))})"
                    return reason, functools.partial(hooks.__contains__, number)
    return None
