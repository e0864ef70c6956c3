"""What is known, at the moment of a call, about the things that a `forward` calls."""

from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as _globals

from ridgeline._accelerate import activations, foreign
from ridgeline._activation import Activation
from ridgeline._norm.layer import FusedNorm

EXCLUDED = "_ridgeline_excluded"
WAS_HOOKED = "_ridgeline_was_hooked"
OPEN_FORWARD = "_ridgeline_open_forward"

CONVOLUTIONS = frozenset(
    {nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d}
)
_READERS = CONVOLUTIONS | {
    *(nn.Linear, nn.Identity, nn.Upsample),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
}
# With the attribute that holds the probability.
DROPOUTS: dict[type, str] = dict.fromkeys(
    (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d), "p"
)

# Taken now, so that a later patch to any of them is noticed.
_SEQUENTIAL = nn.Sequential.forward
_FORWARDS: dict[Any, Any] = {
    kind: kind.forward  # type: ignore[attr-defined]
    for kind in (*activations.MODULES, *DROPOUTS, *_READERS)
}


def learn_foreign_layers() -> None:
    """Of the libraries that have been imported so far."""
    for kind, name in foreign.loaded(foreign.ACTIVATIONS):
        activations.MODULES[kind] = activations.FOREIGN[name]
        _FORWARDS[kind] = kind.forward
    for kind, attribute in foreign.loaded(foreign.DROPOUTS):
        DROPOUTS[kind] = attribute
        _FORWARDS[kind] = kind.forward


def is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _globals._global_forward_hooks
        or _globals._global_forward_pre_hooks
        or _globals._global_backward_hooks
        or _globals._global_backward_pre_hooks
    )


def _counts_as_hooked(module: nn.Module) -> bool:
    """Checkpointing repeats a forward during backward, and it must not fuse more than it did."""
    if torch.compiler.is_compiling():
        return is_hooked(module)
    if is_hooked(module):
        module.__dict__[WAS_HOOKED] = True
    elif torch._C._current_graph_task_id() == -1:
        module.__dict__.pop(WAS_HOOKED, None)
    return WAS_HOOKED in module.__dict__


def _calls_only_forward(module: nn.Module) -> bool:
    own = module.__dict__
    return (
        not ((is_hooked(module) or WAS_HOOKED in own) and _counts_as_hooked(module))
        and module._compiled_call_impl is None
        and type(module).__call__ is nn.Module.__call__
        and EXCLUDED not in own
    )


def _is_stock(module: nn.Module) -> bool:
    kind = type(module)
    forward = kind.forward
    patched = "forward" in module.__dict__ or forward is not _FORWARDS.get(kind, forward)
    return not patched and _calls_only_forward(module)


def is_deferrable(callee: Any) -> bool:
    return (
        isinstance(callee, FusedNorm)
        and type(callee).forward is type(callee)._known_forward
        and callee.activation is None
        and _is_stock(callee)
    )


def is_biased_convolution(callee: Any) -> bool:
    return (
        type(callee) in CONVOLUTIONS
        and type(callee._parameters.get("bias")) in (nn.Parameter, torch.Tensor)
        and _is_stock(callee)
    )


def is_sequence(callee: Any) -> bool:
    """Whether calling it is just calling each of its layers in turn."""
    return (
        isinstance(callee, nn.Sequential)
        and type(callee).forward is _SEQUENTIAL
        and (_is_stock(callee) or open_forward(callee) is not None)
    )


def open_forward(callee: Any) -> Any:
    """The version of a module's `forward` that may return a pending norm, if it is safe to call."""
    if isinstance(callee, nn.Module) and OPEN_FORWARD in callee.__dict__:
        installed, opened = callee.__dict__[OPEN_FORWARD]
        forward = callee.forward
        ours = isinstance(forward, MethodType) and forward.__func__ is installed
        if ours and _calls_only_forward(callee):
            return opened
    return None


def is_transparent(callee: Any) -> bool:
    kind = type(callee)
    if kind in DROPOUTS:
        return not (callee.training and getattr(callee, DROPOUTS[kind]) > 0) and _is_stock(callee)
    return kind is nn.Identity and _is_stock(callee)


def activation_of(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Activation | None:
    """What `callee(x, *args, **kwargs)` is, if it is an activation that can be fused."""
    if not isinstance(callee, nn.Module):
        return activations.of_function(callee, *args, **kwargs)
    describe = activations.MODULES.get(type(callee))
    if describe is None or args or kwargs or not _is_stock(callee):
        return None
    return describe(callee)


def may_overtake(callee: Any, layer: nn.Module) -> bool:
    """Whether `callee` may run before `layer`: it writes to no tensor that the layer touches."""
    if not isinstance(callee, nn.Module) or callee is layer:
        return False
    if is_sequence(callee):
        return all(may_overtake(child, layer) for child in callee.children())
    if isinstance(callee, nn.SyncBatchNorm) and isinstance(layer, nn.SyncBatchNorm):
        return False  # all ranks must keep one order, though only some may have hooks
    if is_deferrable(callee):
        ours = [buffer for buffer in layer._buffers.values() if buffer is not None]
        shared = any(theirs is own for theirs in callee._buffers.values() for own in ours)
        # What follows in the same module gets a tensor that no one else has, and may write to it.
        tail = [getattr(callee, name) for name in callee._tail]  # type: ignore[union-attr]
        return not shared and all(is_transparent(m) or activation_of(m, (), {}) for m in tail)
    if type(callee) in _READERS:
        return _is_stock(callee)
    return activation_of(callee, (), {}) is not None and not getattr(callee, "inplace", False)
