"""Checks and casts a product's operands, and multiplies as a layer does."""

import torch
from torch import Tensor

from ridgeline._activation import NONE
from ridgeline._sparse.autograd import multiply
from ridgeline._sparse.ops import CODES, DTYPES, FLOATS, Form, Options


def check_operand(function: str, name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{function}: {name} must be a {kind.__name__}, got {type(value).__name__}")


def result_code(function: str, dtype: torch.dtype, name: str = "out_dtype") -> int:
    if dtype not in CODES:
        kind = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise kind(f"{function}: {name} has no kernel, got {dtype!r}")
    return CODES[dtype]


def under_autocast(x: Tensor, weight_dtype: torch.dtype) -> tuple[Tensor, torch.dtype]:
    """The input and the result's dtype. A cast of the weight would repack it at every call."""
    if x.dtype not in FLOATS or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return x, x.dtype
    cast = x.to(weight_dtype) if weight_dtype in FLOATS else x
    return cast, torch.get_autocast_dtype(x.device.type)


def layer_linear(
    input: Tensor, packed: Tensor, form: Form, bias: Tensor | None, scale: Tensor | None
) -> Tensor:
    """What a layer computes. One with a scale is quantised, and quantises its input."""
    check_operand("sparse_linear", "input", input, Tensor)
    input, result = under_autocast(input, DTYPES[form[1]])
    code = result_code("sparse_linear", result, "input's dtype")
    options = Options(form, 1.0, NONE, scale is not None, code, 0)
    return multiply((input, packed, bias, scale, None), options)
