"""Turns PyTorch's norms into Ridgeline's and back, in place.

Only the class changes, so parameters, hooks and all references to the layer stay as they are.
"""

import functools
from typing import Any

from torch import Tensor, nn

import ridgeline.nn
from ridgeline._accelerate import foreign, known, pending
from ridgeline._accelerate.deferred import PendingNorm
from ridgeline._norm.layer import FusedNorm

_REPLACEMENTS: dict[type, type] = {
    getattr(nn, name): getattr(ridgeline.nn, name)
    for name in ridgeline.nn.__all__
    if name.endswith(("1d", "2d", "3d", "Norm"))
}
_ORIGINAL = "_ridgeline_swapped_from"
# A subclass that defines one of these computes something else, or would collide with ours.
_OWN_METHODS = ("_apply_instance_norm", "_handle_no_batch_input")
_OUR_NAMES = (
    *("activation", "negative_slope"),
    *("_normalise", "_fused", "_tensors_in_use", "_sightings", "_tail"),
)


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, (nn.modules.batchnorm._NormBase, nn.GroupNorm))


def is_swapped(module: nn.Module) -> bool:
    return _ORIGINAL in vars(module)


def _base_of(kind: type) -> type | None:
    return next((base for base in kind.__mro__ if base in _REPLACEMENTS), None)


def _has_stock_forward(kind: Any) -> bool:
    base: Any = _base_of(kind)
    return kind.forward is base.forward and kind.forward.__module__.startswith("torch.nn.")


def _tail_of(kind: Any) -> tuple[str, ...] | None:
    """If it has the `forward` of another library's norm, the children that this calls next."""
    norms = foreign.loaded(foreign.NORMS)
    return next((tail for owner, tail in norms if kind.forward is owner.forward), None)


def _forward_with_tail(self: FusedNorm, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        return FusedNorm.forward(self, x)
    result = pending.through_tail(PendingNorm(self, x, None, None))
    return pending.settle(result, "its own activation is absent, or cannot be fused")


def obstacle(norm: nn.Module) -> str | None:
    """Why this norm, which is not Ridgeline's, cannot be swapped."""
    kind, base = type(norm), _base_of(type(norm))
    if isinstance(norm, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy: run the model once, then accelerate it"
    if base is None:
        return f"Ridgeline has no {kind.__name__}"
    if nn.utils.parametrize.is_parametrized(norm):
        return "it is parametrized"
    if "forward" in vars(norm) or not (_has_stock_forward(kind) or _tail_of(kind) is not None):
        return "it has its own forward"
    for name in _OWN_METHODS:
        if getattr(kind, name, None) is not getattr(base, name, None) or name in vars(norm):
            return f"it has its own {name}"
    return next((f"it has its own {name}" for name in _OUR_NAMES if hasattr(norm, name)), None)


def _new_swapped(kind: type) -> object:
    """Pickles name this function, so it must keep its name and place."""
    known.learn_foreign_layers()
    return object.__new__(_replacement(kind))


@functools.cache
def _replacement(kind: type) -> type:
    if kind in _REPLACEMENTS:
        return _REPLACEMENTS[kind]

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find a generated class by name.
        return _new_swapped, (kind,), self.__getstate__()

    base = _base_of(kind)
    assert base is not None
    members: dict[str, Any] = {"__reduce_ex__": reduce}
    if (tail := _tail_of(kind)) is not None:
        members |= dict.fromkeys(("forward", "_known_forward"), _forward_with_tail)
        members["_tail"] = tail
    return type(kind.__name__, (kind, _REPLACEMENTS[base]), members)


def swap(norm: nn.Module) -> None:
    if not isinstance(norm, FusedNorm):
        if obstacle(norm) is not None:
            return
        original: type = type(norm)
        vars(norm)[_ORIGINAL] = original
        norm.__class__ = _replacement(original)
    vars(norm).setdefault("_sightings", set())


def unswap(norm: nn.Module) -> None:
    vars(norm).pop("_sightings", None)
    if not is_swapped(norm):
        return
    original = vars(norm).pop(_ORIGINAL)
    current = type(norm)
    if current is _replacement(original):
        norm.__class__ = original
    else:  # parametrize or FSDP has since derived a class of its own from ours
        bases = tuple(original if b is _replacement(original) else b for b in current.__bases__)
        norm.__class__ = type(current.__name__, bases, dict(vars(current)))
