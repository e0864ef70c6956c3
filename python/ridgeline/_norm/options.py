"""The scalar arguments of the ops. The numbers are those of the C++ enums."""

from typing import NamedTuple

from torch import Tensor

INSTANCE, BATCH, GROUP = range(3)
NONE, RELU, LEAKY_RELU, SILU, GELU = range(5)

ACTIVATIONS = {None: NONE, "relu": RELU, "leaky_relu": LEAKY_RELU, "silu": SILU, "gelu": GELU}
GATES = (RELU, LEAKY_RELU)
"""With a residual these save a bit mask for backward. The others save the residual."""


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


def activation_code(name: str | None, negative_slope: float) -> int:
    if not isinstance(negative_slope, (float, int)):
        raise TypeError(f"negative_slope must be a number, got {type(negative_slope).__name__}")
    if not (name is None or isinstance(name, str)) or name not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {name!r}")
    return ACTIVATIONS[name]
