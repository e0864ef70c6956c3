"""Tells calls apart: two with the same key differ only in their tensors' values."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline._graphs import hooks, values
from ridgeline._graphs.values import UnreplayableError, a_kind_of
from ridgeline._torch import internals, native
from ridgeline._torch.modes import in_users_mode, needs_plain_ops

_TENSORS = (Tensor, nn.Parameter)


def _is_sequence(value: object) -> bool:
    return type(value) in (tuple, list, torch.Size) or (
        isinstance(value, tuple) and hasattr(value, "_make")
    )


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        """Each one once, however often it is passed."""
        self._positions: dict[int, int] = {}
        self.key = self._key_of(args), self._key_of(kwargs) if kwargs else None
        if not self.tensors:
            raise UnreplayableError("no argument is a tensor")
        self.device = self.tensors[0].device
        if self.device.type != values.DEVICE_TYPE:
            raise UnreplayableError("an argument is not on a GPU")
        for tensor in self.tensors[1:]:
            if tensor.device != self.device:
                raise UnreplayableError("its arguments are on several devices")

    def _key_of(self, value: Any) -> Hashable:
        kind = type(value)
        if kind in _TENSORS and value.layout == torch.strided and not value.is_nested:
            position = self._positions.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
            return position, value.shape, value.stride(), value.dtype
        if _is_sequence(value):
            return kind, *map(self._key_of, value)
        if kind is dict:
            return kind, *map(self._key_of, value), *map(self._key_of, value.values())
        if values.is_constant(value):
            return values.constant_key(value)
        if isinstance(value, Tensor):
            raise UnreplayableError(
                f"an argument is {a_kind_of(value)} that is not plain and dense"
            )
        raise UnreplayableError(
            f"an argument is {a_kind_of(value)}, which may change between calls"
        )

    def are_unchanged(self) -> bool:
        """Whether no list or dict among them has been edited since."""
        now = Arguments(self.args, self.kwargs)
        return now.key == self.key and now._positions == self._positions

    def with_tensors(self, tensors: Iterable[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        others = dict(zip(self._positions, tensors, strict=True))

        def rebuilt(value: Any) -> Any:
            if _is_sequence(value):
                return getattr(value, "_make", type(value))(map(rebuilt, value))
            if type(value) is dict:
                return {name: rebuilt(item) for name, item in value.items()}
            return others.get(id(value), value)

        return rebuilt(self.args), rebuilt(self.kwargs)


def check_setting() -> None:
    """Raises if what goes on around the call rules a replay out."""
    if internals.has_global_forward_hooks():
        raise UnreplayableError("there is a hook on every module")
    if needs_plain_ops() or internals.in_dispatch_mode() or in_users_mode():
        raise UnreplayableError("a tracer, a transform or a mode is watching its ops")
    if hooks.is_being_collected():
        raise UnreplayableError("a model around it collects its hidden states")
    if native is None:
        raise UnreplayableError("this PyTorch lacks a name that Ridgeline's C++ needs")
    if internals.parametrization_cache() is not None:
        raise UnreplayableError("parametrize.cached() is on")


def setting_key() -> Hashable:
    """PyTorch's settings that choose kernels, dtypes or devices."""
    kind = values.DEVICE_TYPE
    return (
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        torch.get_default_dtype(),
        internals.backend_settings(),
        *[getattr(mode, "device", None) for mode in internals.function_modes()],
    )
