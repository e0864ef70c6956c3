"""What the parts of this package agree on."""

import enum
import numbers
import re
import types

import torch
from torch import Tensor

from ridgeline._torch.errors import is_dense
from ridgeline._torch.modes import is_stand_in

DEVICE_TYPE = "cuda"

_CONSTANTS = (
    types.NoneType,
    str,
    bytes,
    numbers.Number,
    enum.Enum,
    range,
    types.EllipsisType,
    torch.dtype,
    torch.device,
    torch.memory_format,
)


class UnreplayableError(Exception):
    """Says why a call must run as it is, in a clause such as "it waits for the GPU"."""


def is_constant(value: object) -> bool:
    return issubclass(type(value), _CONSTANTS)


def constant_key(value: object) -> tuple[type, object]:
    """Unlike `==`, it tells 1 from True and 0.0 from -0.0, and NaN matches itself."""
    is_inexact = isinstance(value, numbers.Number) and not isinstance(value, int)
    return type(value), repr(value) if is_inexact else value


def is_in_memory(tensor: Tensor) -> bool:
    """Whether an address, sizes and strides say all about its values."""
    return not (torch.nn.parameter.is_lazy(tensor) or is_stand_in(tensor)) and is_dense(tensor)


def storage_of(tensor: Tensor) -> int:
    """The same for all views of a tensor."""
    return tensor.untyped_storage().data_ptr()


def a_kind_of(value: object) -> str:
    name = type(value).__name__
    return f"an {name}" if re.match("(?i)[aeio]|nd", name) else f"a {name}"
