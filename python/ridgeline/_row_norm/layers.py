"""What `ridgeline.nn.LayerNorm` and `RMSNorm` add to PyTorch's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline._accelerate.install import refuse_scripting
from ridgeline._activation import activation_code
from ridgeline._norm.layer import Built, as_one_node
from ridgeline._row_norm.arguments import normalise
from ridgeline._row_norm.options import LAYER, RMS, Operands


class FusedRowNorm(Built):
    normalized_shape: tuple[int, ...]
    weight: Any
    eps: Any

    __prepare_scriptable__ = refuse_scripting

    def _configure(self, dim: int | None, weight_offset: float, activation: str | None) -> None:
        activation_code(activation)
        if dim is not None and len(self.normalized_shape) != 1:
            raise ValueError(
                f"with dim, normalized_shape must be one size, got {list(self.normalized_shape)}"
            )
        self.dim, self.weight_offset, self.activation = dim, weight_offset, activation
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The weight starts so that it scales by one."""
        super().reset_parameters()  # type: ignore[misc]
        if self.weight is not None:
            nn.init.constant_(self.weight, 1 - getattr(self, "weight_offset", 0))

    def forward(self, input: Tensor, add: Tensor | None = None) -> Any:
        if isinstance(input, torch.fx.Proxy):
            return as_one_node(self, input, add)
        kind, bias = (LAYER, self.bias) if isinstance(self, nn.LayerNorm) else (RMS, None)
        operands = Operands(input, self.weight, bias, add=add)
        settings = (self.dim, add is not None, self.weight_offset, self.activation, None)
        return normalise(kind, operands, self.normalized_shape, self.eps, *settings)

    def extra_repr(self) -> str:
        defaults = {"dim": None, "weight_offset": 0, "activation": None}
        changed = [name for name, default in defaults.items() if getattr(self, name) != default]
        return ", ".join([super().extra_repr(), *(f"{n}={getattr(self, n)!r}" for n in changed)])


class FusedLayerNorm(FusedRowNorm, nn.LayerNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        dim: int | None = None,
        weight_offset: float = 0.0,
        activation: str | None = None,
    ) -> None:
        arguments: Any = (normalized_shape, eps, elementwise_affine, bias, device, dtype)
        super().__init__(*arguments)
        self._configure(dim, weight_offset, activation)


class FusedRMSNorm(FusedRowNorm, nn.RMSNorm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        dim: int | None = None,
        weight_offset: float = 0.0,
        activation: str | None = None,
    ) -> None:
        arguments: Any = (normalized_shape, eps, elementwise_affine, device, dtype)
        super().__init__(*arguments)
        self._configure(dim, weight_offset, activation)
