"""What is known, at the moment of a call, about the things that a `forward` calls."""

from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _globals

from ridgeline._accelerate import activations, foreign
from ridgeline._activation import Activation
from ridgeline._modules import is_bare
from ridgeline._norm.layer import FusedNorm

EXCLUDED = "_ridgeline_excluded"
WAS_HOOKED = "_ridgeline_was_hooked"
OPEN_FORWARD = "_ridgeline_open_forward"
_COMPILED = "_compiled_call_impl"

CONVOLUTIONS = frozenset(
    {nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d}
)
_PLAIN_TENSORS = (nn.Parameter, torch.Tensor)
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


def _only_calls(module: nn.Module, forward: Any, installed: Any = None) -> bool:
    """Whether a call does nothing but run its class's `forward`, or our version of that."""
    if not is_dynamo_compiling() and is_bare(
        module, forward, installed, _COMPILED, EXCLUDED, WAS_HOOKED
    ):
        return True
    # The compiler notices a change to `module.forward`, but none to that entry of `own`.
    own, kind, bound = module.__dict__, type(module), module.forward
    return (
        not _counts_as_hooked(module)
        and kind.forward is forward
        and isinstance(bound, MethodType)
        and bound.__func__ is (forward if installed is None else installed.__func__)
        and bound.__self__ is module
        and own.get(_COMPILED) is None
        and kind.__call__ is nn.Module.__call__
        and EXCLUDED not in own
    )


def is_deferrable(callee: Any) -> bool:
    kind = type(callee)
    return (
        issubclass(kind, FusedNorm)
        and callee.activation is None
        and _only_calls(callee, kind._known_forward)
    )


def is_biased_convolution(callee: Any) -> bool:
    kind = type(callee)
    return (
        kind in CONVOLUTIONS
        and type(callee._parameters.get("bias")) in _PLAIN_TENSORS
        and _only_calls(callee, _FORWARDS[kind])
    )


def is_sequence(callee: Any) -> bool:
    """Whether calling it is just calling each of its layers in turn."""
    kind = type(callee)
    return (
        issubclass(kind, nn.Sequential)
        and kind.forward is _SEQUENTIAL
        and (open_forward(callee) is not None or _only_calls(callee, _SEQUENTIAL))
    )


def open_forward(callee: Any) -> Any:
    """The version of a module's `forward` that may return a pending norm, if it is safe to call."""
    kind = type(callee)
    if issubclass(kind, nn.Module) and OPEN_FORWARD in callee.__dict__:
        installed, opened = callee.__dict__[OPEN_FORWARD]
        if _only_calls(callee, kind.forward, installed):
            return opened
    return None


def is_transparent(callee: Any) -> bool:
    kind = type(callee)
    if kind in DROPOUTS:
        if callee.training and getattr(callee, DROPOUTS[kind]) > 0:
            return False
    elif kind is not nn.Identity:
        return False
    return _only_calls(callee, _FORWARDS[kind])


def activation_of(callee: Any) -> Activation | None:
    """What `callee(x)` is, if it is an activation that can be fused."""
    kind = type(callee)
    if kind in activations.MODULES:
        return activations.MODULES[kind](callee) if _only_calls(callee, _FORWARDS[kind]) else None
    return None if issubclass(kind, nn.Module) else activations.of_function(callee)


def may_overtake(callee: Any, layer: nn.Module) -> bool:
    """Whether `callee` may run before `layer`: it writes to no tensor that the layer touches."""
    kind = type(callee)
    if not issubclass(kind, nn.Module) or callee is layer:
        return False
    if kind in _READERS:
        return _only_calls(callee, _FORWARDS[kind])
    if is_deferrable(callee):
        return _commute(callee, layer)
    if is_sequence(callee):
        return all(may_overtake(child, layer) for child in callee._modules.values())
    return activation_of(callee) is not None and not getattr(callee, "inplace", False)


def _commute(norm: FusedNorm, layer: nn.Module) -> bool:
    if isinstance(norm, nn.SyncBatchNorm) and isinstance(layer, nn.SyncBatchNorm):
        return False  # all ranks must keep one order, though only some may have hooks
    for theirs in norm._buffers.values():
        for own in layer._buffers.values():
            if theirs is own and own is not None:
                return False
    # What follows in the same module gets a tensor that no one else has, and may write to it.
    tail = [getattr(norm, name) for name in norm._tail]
    return all(is_transparent(child) or activation_of(child) for child in tail)
