"""The compiled ops: how their arguments are encoded, and the shapes of their results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ridgeline._torch import library, ops
from ridgeline._torch.errors import call_clearly, check_not_partly_meta

# The numbers are those of the C++ enum.
DTYPES = {
    0: torch.float16,
    1: torch.bfloat16,
    2: torch.float32,
    6: torch.int8,
    7: torch.int32,
    8: torch.float8_e4m3fn,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
EIGHT_BIT = (torch.int8, torch.float8_e4m3fn)
LEAKY_SLOPE = 0.01
PACKING_VERSION: int = ops.sparse_packing_version()

Form = tuple[int, int, int, int]
"""What packed bytes hold: the packing's version, the dtype's code, the rows and the columns."""


class Options(NamedTuple):
    """The arguments of `sparse_linear` that are not tensors."""

    form: Form
    scale: float
    activation: int
    quantize: bool
    out_dtype: int
    alg_id: int


def check_weight_dtype(function: str, name: str, dtype: object) -> None:
    if dtype not in FLOATS + EIGHT_BIT:
        kind = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise kind(
            f"{function}: {name} must be float16, bfloat16, float32, int8 or float8_e4m3fn,"
            f" got {dtype!r}"
        )


def form_of(dtype: torch.dtype, rows: int, columns: int) -> Form:
    return PACKING_VERSION, CODES[dtype], rows, columns


@torch.compiler.assume_constant_result
def packed_bytes(dtype: torch.dtype, rows: int, columns: int) -> int:
    return call_clearly(ops.sparse_packed_bytes, CODES[dtype], rows, columns)


def _packed_like(tensor: Tensor, columns: int) -> Tensor:
    size = packed_bytes(tensor.dtype, int(tensor.shape[0]), int(columns))
    return tensor.new_empty(size, dtype=torch.uint8)


def _bitmask_shapes(packed: Tensor, form: Sequence[int]) -> tuple[Tensor, Tensor]:
    _, code, rows, columns = form
    values = packed.new_empty(rows, columns // 2, dtype=DTYPES[code])
    return values, packed.new_empty(rows, (columns + 7) // 8)


def _linear_shape(input: Tensor, *arguments: Any) -> Tensor:
    check_not_partly_meta("sparse_linear", (input, *arguments[:4]))
    options = Options(*arguments[4:])
    *_, rows, columns = options.form
    if input.dim() == 0 or input.shape[-1] != columns:
        raise ValueError(
            f"sparse_linear: input must have the shape (..., {columns}), got {tuple(input.shape)}"
        )
    return input.new_empty((*input.shape[:-1], rows), dtype=DTYPES[options.out_dtype])


def _matmul_shape(packed: Tensor, b: Tensor, *arguments: Any) -> Tensor:
    bias, alpha, form, _, out_dtype, transposed, _ = arguments
    check_not_partly_meta("sparse_matmul", (packed, b, bias, alpha))
    shape = (b.shape[1], form[2]) if transposed else (form[2], b.shape[1])
    return b.new_empty(shape, dtype=DTYPES[out_dtype])


_SHAPES: dict[str, Any] = {
    "prune": lambda weight: weight.new_empty(weight.shape),
    "compress": lambda weight: _packed_like(weight, weight.shape[1]),
    "from_bitmask": lambda values, bitmask: _packed_like(values, 2 * values.shape[1]),
    "to_bitmask": _bitmask_shapes,
    "to_dense": lambda packed, form: packed.new_empty(form[2:], dtype=DTYPES[form[1]]),
    "linear": _linear_shape,
    "linear_eager": _linear_shape,
    "matmul": _matmul_shape,
}
for _name, _shapes in _SHAPES.items():
    torch.library.register_fake(f"ridgeline::sparse_{_name}", _shapes, lib=library)
    if _name != "linear":  # the others run only where no gradient is wanted
        library.impl(f"sparse_{_name}", torch.library.fallthrough_kernel, "Autograd")
