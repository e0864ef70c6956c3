"""Lets go of a max pool's input, which PyTorch saves though backward needs only its layout.

The plain activation before the pool saves that tensor too. A fused norm does not, so it is freed.
"""

from typing import Any

import torch
from torch import Tensor

from ridgeline._norm import autograd, sync
from ridgeline._torch import internals

LEAST_ELEMENTS = 1 << 20
"""A smaller input is not worth the host's time."""

_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


def _layout_of(input: Tensor) -> _Layout:
    return input.shape, input.stride(), input.dtype, input.device


def _stand_in(layout: _Layout) -> Tensor:
    shape, strides, dtype, device = layout
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _comes_from_norm(input: Tensor) -> bool:
    """Any other op may have saved it too. The stand-in would then be one tensor more."""
    module = getattr(internals.function_of(input), "__module__", None)
    return module in (autograd.__name__, sync.__name__)


def release_input(input: Tensor, output: Any) -> None:
    """Takes what a stock max pool was given, and what it has returned."""
    values = output[0] if isinstance(output, tuple) else output
    if (
        type(values) is Tensor
        and not (internals.in_compiled_code() or internals.is_transforming())
        and _comes_from_norm(input)
        and (saved := internals.saved_pool_input(values)) is not None
    ):
        saved.register_hooks(_layout_of, _stand_in)
