"""Which norm layers the kernels can stand in for, and the calls of those layers."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import batchnorm, instancenorm, normalization

from ridgeline._accelerate import foreign, rules, stock
from ridgeline._accelerate.rules import Rule
from ridgeline._accelerate.stock import ObstacleError
from ridgeline._activation import NO_ACTIVATION, Activation
from ridgeline._norm import layer as layers
from ridgeline._norm.options import BATCH, GROUP
from ridgeline._torch import internals
from ridgeline._torch.errors import is_dense
from ridgeline._torch.models import place_of
from ridgeline._torch.modes import expects_pytorch_functions, in_users_mode

CALLS = "_ridgeline_calls"
"""The attribute of an accelerated norm that holds a set of `Call`s."""

_ANY = 64
# From the files that define them, since users rebind names such as `torch.nn.SyncBatchNorm`.
_RANKS: dict[type, tuple[int, int]] = {
    batchnorm.BatchNorm1d: (2, 3),
    batchnorm.BatchNorm2d: (4, 4),
    batchnorm.BatchNorm3d: (5, 5),
    batchnorm.SyncBatchNorm: (2, _ANY),
    instancenorm.InstanceNorm1d: (3, 3),
    instancenorm.InstanceNorm2d: (4, 4),
    instancenorm.InstanceNorm3d: (5, 5),
    normalization.GroupNorm: (2, _ANY),
}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

Reason = tuple[str, str, str] | None
"""Why no more was fused: the file and line, a template, and the name that goes into it."""

HOOKED = ("", "it had hooks", "")
UNUSUAL = ("", "its input has no batch axis, or an unusual dtype", "")
LEFT_TO_PYTORCH = ("", "PyTorch ran it, for a tracer, a tensor subclass or an unusual input", "")


class Call(NamedTuple):
    """One way in which a layer has been called."""

    activation: int
    residual: bool
    input_bias: int
    """The number of its axes, or zero."""
    layout: str
    reason: Reason
    modulated: bool = False
    cast: bool = False
    """Whether it wrote a narrower dtype than its own, in place of a later cast."""


class InputError(ValueError, RuntimeError):
    """Callers may expect either: PyTorch's layers raise the second, and Ridgeline's the first."""


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, (internals.NormBase, normalization.GroupNorm))


def is_built(norm: nn.Module) -> bool:
    """Whether it is a layer of `ridgeline.nn`, and not a swapped one."""
    return isinstance(norm, layers.Built)


def check_instance(norm: nn.Module) -> None:
    if isinstance(norm, nn.modules.lazy.LazyModuleMixin):
        raise ObstacleError("it is lazy: run the model once, then accelerate it")
    if nn.utils.parametrize.is_parametrized(norm):
        raise ObstacleError("it is parametrized")
    taken = () if is_built(norm) or CALLS in vars(norm) else ("activation", "negative_slope")
    for name in (*taken, *internals.INSTANCE_NORM_HELPERS):
        if name in vars(norm) or (name in taken and hasattr(norm, name)):
            raise ObstacleError(f"it has its own {name}")


def rule_for(kind: Any) -> Rule:
    """Raises ObstacleError if this class may compute something that the kernels do not."""
    base: Any = next((base for base in kind.__mro__ if base in _RANKS), None)
    if base is None:
        raise ObstacleError(f"Ridgeline has no {kind.__name__}")
    rule = Rule(rules.NORM, stock.pinned(None, "forward", layers.forward), kind)
    rule.code, rule.may_synchronise = layers.kind_of(kind), base is batchnorm.SyncBatchNorm
    if getattr(kind, internals.CHECK_RANK, None) is getattr(base, internals.CHECK_RANK, None):
        rule.ranks = _RANKS[base]
    if kind.forward is layers.forward:
        return rule

    rule.swapped, rule.guards = True, stock.class_guards(base)
    for owner, tail in foreign.loaded(foreign.NORMS):
        if kind.forward is owner.forward and rule.guards[0][0] is None:
            inherited = [(each or base, name, value) for each, name, value in rule.guards]
            rule.guards = inherited + stock.guards_with_functions("forward", kind.forward)
            rule.tail = tail
    for owner, name, value in rule.guards:
        if owner is None and getattr(kind, name) is not value:
            raise ObstacleError(f"it has its own {name} ({place_of(getattr(kind, name))})")
    return rule


def has_stored_parameters(layer: nn.Module) -> bool:
    """A parametrization would run the user's code."""
    return not hasattr(type(layer), "weight") and not hasattr(type(layer), "bias")


def _has_activation(layer: Any, rule: Rule) -> bool:
    """On PyTorch's layer, other code may keep anything under that name."""
    activation = getattr(layer, "activation", None)
    return isinstance(activation, str) if rule.swapped else activation is not None


def _is_for_pytorch(layer: Any, rule: Rule, input: Tensor) -> bool:
    return (
        internals.is_tracing()
        or rules.remembered(layer, rules.WAS_IN_MODE, in_users_mode())
        or expects_pytorch_functions(input, internals.parameters(layer).get("weight"))
        or (input.numel() == 0 and not rule.may_synchronise)
    )


def fits(layer: Any, rule: Rule, input: Any) -> bool:
    """Whether the call may wait: it will neither raise nor run any code of the user's."""
    if (
        not isinstance(input, Tensor)
        or _has_activation(layer, rule)
        or not has_stored_parameters(layer)
        or not is_dense(input)
        or not rule.ranks[0] <= input.dim() <= rule.ranks[1]
        or input.dtype not in _FLOATS
        or _is_for_pytorch(layer, rule, input)
    ):
        return False
    weight, (samples, channels, *spatial) = layer.weight, input.shape
    return (
        channels == (layer.num_channels if rule.code == GROUP else layer.num_features)
        and math.prod(spatial) * (samples if rule.code == BATCH else 1) != 1
        and (weight is None or weight.dtype in (input.dtype, torch.float32))
        and (weight is None or weight.device == input.device)
    )


def _layout_of(input: Tensor) -> str:
    if input.is_contiguous():
        return "channels-first"
    if input.dim() < 3:
        return "strided"
    batch, channel, *spatial = input.stride()
    longer = zip((batch, *spatial), (input.shape[0], *input.shape[2:]), strict=True)
    strides = [stride for stride, size in longer if size != 1]
    if channel == 1 and all(slower >= faster for slower, faster in itertools.pairwise(strides)):
        return "channels-last"
    return "CHWN" if batch == 1 else "strided"


def note(layer: nn.Module, *call: Any) -> None:
    if not is_compiling():
        layer.__dict__.get(CALLS, set()).add(call)


def run(
    layer: Any,
    rule: Rule,
    inputs: tuple[Tensor, Tensor | None, Tensor | None],
    activation: Activation,
    reason: Reason,
    modulation: layers.Modulation = (None, None),
    mask: Tensor | None = None,
) -> Tensor:
    input, input_bias, residual = inputs
    layout = _layout_of(input)
    if rule.swapped and layout in ("CHWN", "strided"):
        input = input.contiguous()  # the model may rely on PyTorch's contiguous result
    output = layers.run(layer, input, input_bias, residual, activation, modulation, mask)
    axes = 0 if input_bias is None else input_bias.dim()
    modulated = [True] * (modulation[0] is not None)
    note(layer, activation.code, residual is not None, axes, layout, reason, *modulated)
    return output


def forward(rule: Rule, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call that does not fit, or that has more arguments than the input."""
    own_forward = type(layer).forward
    if rule.tail:
        return leave_to(own_forward, layer, *args, **kwargs)
    input, residual, mask = _arguments(*args, **kwargs)
    activation = layers.own_activation(layer) if _has_activation(layer, rule) else NO_ACTIVATION
    as_pytorch = rule.swapped and residual is None and mask is None and activation is NO_ACTIVATION
    if not isinstance(input, Tensor) or not is_dense(input):
        return (own_forward if as_pytorch else layers.forward)(layer, *args, **kwargs)
    if as_pytorch and _is_for_pytorch(layer, rule, input):
        return leave_to(own_forward, layer, input)
    reason = UNUSUAL if as_pytorch and not kwargs else None
    try:
        return run(layer, rule, (input, None, residual), activation, reason, mask=mask)
    except (TypeError, ValueError) as refusal:
        if not as_pytorch:
            raise
        message = str(refusal)
    try:
        return leave_to(own_forward, layer, input)
    except (RuntimeError, ValueError):
        raise InputError(message) from None


def _arguments(
    input: Any, residual: Tensor | None = None, *, mask: Tensor | None = None
) -> tuple[Any, Tensor | None, Tensor | None]:
    return input, residual, mask


def leave_to(own_forward: Any, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    output = own_forward(layer, *args, **kwargs)
    note(layer, 0, False, 0, "", LEFT_TO_PYTORCH)
    return output
