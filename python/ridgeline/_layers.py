"""What the layers of `ridgeline.nn` add to PyTorch's."""

from abc import ABCMeta
from typing import Any

import ridgeline._torch  # noqa: F401  (first, for its message when PyTorch is missing)

# isort: split
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import SyncBatchNorm

from ridgeline._accelerate import install, norms, swap
from ridgeline._activation import activation_named
from ridgeline._norm import layer
from ridgeline._torch import internals
from ridgeline._torch.models import check_model, is_replaced


class _AlsoSwapped(ABCMeta):
    """A swapped layer keeps PyTorch's class, and yet is an instance of ours of the same name."""

    def __instancecheck__(cls, instance: object) -> bool:
        if super().__instancecheck__(instance):
            return True
        if cls.__module__ != "ridgeline.nn":  # a user's subclass has only its own instances
            return False
        stock = next(base for base in cls.__mro__[1:] if base.__name__ == cls.__name__)
        return isinstance(instance, stock) and norms.CALLS in instance.__dict__


class FusedNorm(layer.Built, metaclass=_AlsoSwapped):
    activation: str | None = None

    forward = layer.forward
    __prepare_scriptable__ = install.refuse_scripting
    __setstate__ = swap.set_state

    def _set_activation(self, activation: str | None, negative_slope: float | Tensor) -> None:
        activation_named(activation, negative_slope)
        self.activation = activation
        self.negative_slope = negative_slope

    def extra_repr(self) -> str:
        text = super().extra_repr()
        if self.activation is not None:
            text += f", activation={self.activation!r}"
        if self.activation == "leaky_relu":
            slope = getattr(self, "negative_slope", 0.01)
            shown = f"Tensor{list(slope.shape)}" if isinstance(slope, Tensor) else slope
            text += f", negative_slope={shown}"
        return text


class FusedInstanceNorm(FusedNorm, internals.InstanceNormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float | Tensor = 0.01,
        **newer: Any,
    ) -> None:
        arguments: Any = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*arguments, **newer)
        self._set_activation(activation, negative_slope)


class FusedBatchNorm(FusedNorm, internals.BatchNormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float | Tensor = 0.01,
        **newer: Any,
    ) -> None:
        arguments = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*arguments, **newer)
        self._set_activation(activation, negative_slope)


class FusedGroupNorm(FusedNorm, nn.GroupNorm):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float | Tensor = 0.01,
        **newer: Any,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **newer)
        self._set_activation(activation, negative_slope)


class FusedSyncBatchNorm(FusedBatchNorm, SyncBatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float | Tensor = 0.01,
        **newer: Any,
    ) -> None:
        arguments = (num_features, eps, momentum, affine, track_running_stats, process_group)
        SyncBatchNorm.__init__(self, *arguments, device, dtype, **newer)
        self._set_activation(activation, negative_slope)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """As PyTorch's, but it makes layers of this class, and they keep their activations."""
        check_model("convert_sync_batchnorm", module, "module")
        norms = {
            norm: name or "the module"
            for name, norm in module.named_modules()
            if isinstance(norm, internals.BatchNormBase)
        }
        for norm, name in norms.items():
            if obstacle := _obstacle(norm):
                raise ValueError(f"convert_sync_batchnorm: {name} {obstacle}")
        made: dict[Any, nn.Module] = {norm: cls._like(norm, process_group) for norm in norms}
        for parent in list(module.modules()):
            children = internals.children(parent)
            children.update({name: made[old] for name, old in children.items() if old in made})
        return made.get(module, module)

    @classmethod
    def _like(cls, norm: nn.Module, process_group: Any) -> nn.Module:
        """It shares the tensors and hooks of `norm`, so their handles still work."""
        methods = install.installed_methods(norm)
        # `restore` must find a layer of PyTorch's where there was one.
        made = object.__new__(SyncBatchNorm if methods and not norms.is_built(norm) else cls)
        vars(made).update(install.own_state(norm), process_group=process_group)
        vars(made).pop("forward", None)
        install.install(made, methods)
        return made


def _obstacle(norm: nn.Module) -> str | None:
    if isinstance(norm, nn.modules.lazy.LazyModuleMixin):
        return "is lazy: run the model once first"
    if nn.utils.parametrize.is_parametrized(norm):
        return "is parametrized: convert the model before that"
    known = (layer.forward, nn.BatchNorm2d.forward, SyncBatchNorm.forward)
    replaced = is_replaced(norm) and not install.installed_methods(norm)
    if replaced or type(norm).forward not in known:
        return (
            "has its own forward, which would be lost: use its library's conversion, and then"
            " ridgeline.accelerate"
        )
    return None
