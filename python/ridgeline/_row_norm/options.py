"""The arguments of the ops, in the order of their schemas. The numbers are the C++ enums'."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline._activation import NONE

LAYER, RMS = range(2)
OP_NAMES = ("layer_norm", "rms_norm")
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
"""By number."""


class Operands(NamedTuple):
    """All that can have a gradient. Gradients come in the same order, and so do their bits."""

    input: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    input_bias: Tensor | None = None
    add: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None

    def sum_dtype(self) -> torch.dtype:
        dtype = self.input.dtype
        return dtype if self.add is None else torch.promote_types(dtype, self.add.dtype)


OPERANDS = Operands._fields


def gradient_bits(names: Iterable[str]) -> int:
    return sum(1 << OPERANDS.index(name) for name in names)


class Options(NamedTuple):
    kind: int
    first_axis: int
    """Not negative."""
    axis_count: int
    eps: float
    min_deviation: float = 0.0
    weight_offset: float = 0.0
    scale_offset: float = 1.0
    activation: int = NONE
    negative_slope: float = 0.01
    out_dtype: int = 0
    contiguous: bool = False
    """Whether the output's rows are contiguous and in order, whatever the input's layout."""
    returns_sum: bool = False

    def axes(self) -> list[int]:
        return list(range(self.first_axis, self.first_axis + self.axis_count))


def split_operands(arguments: Any) -> tuple[Operands, Any]:
    """The operands that an op's arguments start with, and the rest."""
    return Operands(*arguments[: len(OPERANDS)]), arguments[len(OPERANDS) :]
