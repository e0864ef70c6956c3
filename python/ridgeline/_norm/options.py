"""The arguments of the ops, in the order of their schemas. The numbers are the C++ enums'."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ridgeline._activation import LEAKY_RELU, RELU

INSTANCE, BATCH, GROUP = range(3)
OP_NAMES = ("instance_norm", "batch_norm", "group_norm")

GATES = (RELU, LEAKY_RELU)
"""With a residual these save a bit an element for backward. The others save the residual."""


class Operands(NamedTuple):
    """All that can have a gradient. Gradients come in the same order, and so do their bits."""

    input: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    input_bias: Tensor | None = None
    slope: Tensor | None = None
    """PReLU's."""


OPERANDS = Operands._fields


def gradient_bits(names: Iterable[str]) -> int:
    return sum(1 << OPERANDS.index(name) for name in names)


class Options(NamedTuple):
    kind: int
    groups: int
    use_input_stats: bool
    eps: float
    activation: int
    negative_slope: float


class Running(NamedTuple):
    mean: Tensor | None
    var: Tensor | None
    batches: Tensor | None
    momentum: float | None
    """None is a cumulative average over `batches`."""


NOT_RUNNING = Running(None, None, None, 0.0)


def split_operands(arguments: Any) -> tuple[Operands, Any]:
    """The operands that an op's arguments start with, and the rest."""
    return Operands(*arguments[: len(OPERANDS)]), arguments[len(OPERANDS) :]


def split_options(arguments: Any) -> tuple[Options, Any, Tensor | None]:
    """The last arguments of an op: the options, one more, and the mask, which may be left out."""
    count = len(Options._fields)
    mask = arguments[count + 1] if len(arguments) > count + 1 else None
    return Options(*arguments[:count]), arguments[count], mask
