"""The arguments of the ops. The numbers are those of the C++ enums."""

from typing import NamedTuple

from torch import Tensor

from ridgeline._activation import LEAKY_RELU, RELU

INSTANCE, BATCH, GROUP = range(3)

GATES = (RELU, LEAKY_RELU)
"""With a residual these save a bit mask for backward. The others save the residual."""


Operands = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
"""Input, weight, bias, residual, input bias and PReLU's slope: all that can have a gradient."""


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
