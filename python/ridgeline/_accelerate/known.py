"""What is known, at the moment of a call, about the things that a `forward` calls."""

from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as _globals

from ridgeline._norm.layer import FusedNorm

EXCLUDED = "_ridgeline_excluded"
WAS_HOOKED = "_ridgeline_was_hooked"
OPEN_FORWARD = "_ridgeline_open_forward"

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_READERS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear, nn.Identity, nn.Upsample),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
)
TRANSPARENT = (nn.Identity, *_DROPOUTS)

# Taken now, so that a later patch to any of them is noticed.
_RELU, _LEAKY_RELU = functional.relu, functional.leaky_relu
_SILU, _GELU = functional.silu, functional.gelu
_FORWARDS: dict[type, Any] = {
    kind: kind.forward
    for kind in (nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.GELU, *TRANSPARENT, *_READERS)
}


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
    elif WAS_HOOKED in module.__dict__ and torch._C._current_graph_task_id() == -1:
        module.__dict__.pop(WAS_HOOKED, None)
    return WAS_HOOKED in module.__dict__


def _calls_only_forward(module: nn.Module) -> bool:
    return (
        not _counts_as_hooked(module)
        and module._compiled_call_impl is None
        and type(module).__call__ is nn.Module.__call__
        and EXCLUDED not in module.__dict__
    )


def _is_stock(module: nn.Module) -> bool:
    kind = type(module)
    patched = "forward" in module.__dict__ or kind.forward is not _FORWARDS.get(kind, kind.forward)
    return not patched and _calls_only_forward(module)


def is_deferrable(callee: Any) -> bool:
    return (
        isinstance(callee, FusedNorm)
        and type(callee).forward is FusedNorm.forward
        and callee.activation is None
        and _is_stock(callee)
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
    inactive = kind is nn.Identity or (kind in _DROPOUTS and not (callee.training and callee.p > 0))
    return inactive and _is_stock(callee)


def activation_of(
    callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, float] | None:
    """The name and slope, if `callee(x, *args, **kwargs)` is an activation that can be fused."""
    if not isinstance(callee, nn.Module):
        return _function_activation(callee, args, kwargs)
    if args or kwargs or not _is_stock(callee):
        return None
    if type(callee) is nn.ReLU:
        return _function_activation(functional.relu, (), {})
    if type(callee) is nn.LeakyReLU:
        return _function_activation(functional.leaky_relu, (callee.negative_slope,), {})
    if type(callee) is nn.SiLU:
        return _function_activation(functional.silu, (), {})
    if type(callee) is nn.GELU and callee.approximate == "none":
        return _function_activation(functional.gelu, (), {})
    return None


def _leaky(slope: Any) -> tuple[str, float] | None:
    return ("leaky_relu", slope) if isinstance(slope, (float, int)) else None


def _function_activation(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, float] | None:
    # Working in place changes nothing: no one else holds a pending result.
    others = [name for name in kwargs if name != "inplace"]
    if function is _LEAKY_RELU and len(args) <= 2 and others in ([], ["negative_slope"]):
        return _leaky(args[0] if args else kwargs.get("negative_slope", 0.01))
    if len(args) <= 1 and not others:
        if function is _RELU:
            return "relu", 0.0
        if function is _SILU:
            return "silu", 0.0
    if not args and not kwargs:
        if function is torch.relu or function is torch.relu_:
            return "relu", 0.0
        if function is _GELU:
            return "gelu", 0.0
    return None


def may_overtake(callee: Any, norm: FusedNorm) -> bool:
    """Whether `callee` may run before `norm`: it writes to no tensor that the norm touches."""
    if not isinstance(callee, nn.Module) or callee is norm:
        return False
    kind = type(callee)
    if kind.forward is nn.Sequential.forward and isinstance(callee, nn.Sequential):
        plain = _is_stock(callee) or open_forward(callee) is not None
        return plain and all(may_overtake(child, norm) for child in callee)
    if is_deferrable(callee):
        ours = [buffer for buffer in norm._buffers.values() if buffer is not None]
        return not any(theirs is own for theirs in callee._buffers.values() for own in ours)
    return kind in _READERS and _is_stock(callee)
