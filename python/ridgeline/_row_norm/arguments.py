"""Takes the arguments of `functional.layer_norm` and `rms_norm` to those of the op."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ridgeline._activation import activation_code
from ridgeline._row_norm.options import FLOATS, OP_NAMES, Operands, Options
from ridgeline._row_norm.route import run_row_norm
from ridgeline._torch import internals
from ridgeline._torch.errors import check_dense

WIDENED_ON_CUDA = tuple(internals.autocast_widens(name, "cuda") for name in OP_NAMES)
"""Whether autocast makes PyTorch's function return float32."""


def default_eps(dtype: torch.dtype) -> float:
    """That of PyTorch's RMS norm."""
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def _first_axis(op: str, input: Tensor, shape: tuple[int, ...], dim: int | None) -> int:
    rank = input.dim()
    if dim is not None and not isinstance(dim, int):
        raise TypeError(f"{op}: dim must be an int or None, got {type(dim).__name__}")
    if dim is not None and not -rank <= dim < rank:
        raise ValueError(
            f"{op}: dim must be an axis of the input, whose shape is {list(input.shape)}, got {dim}"
        )
    first, end = (rank - len(shape), rank) if dim is None else (dim % rank, dim % rank + 1)
    if not shape or first < 0 or tuple(input.shape[first:end]) != shape:
        axes = "the last axes" if dim is None else f"axis {dim}"
        raise ValueError(
            f"{op}: normalized_shape must be that of {axes} of the input, whose shape is"
            f" {list(input.shape)}, got {list(shape)}"
        )
    return first


def _broadcast(op: str, operands: Operands, options: Options) -> Operands:
    """The kernels want the scale and the shift in one shape, with whole rows."""
    full = operands.input.shape
    given = {n: t for n in ("scale", "shift") if (t := getattr(operands, n)) is not None}
    check_dense(op, given)
    shape = [size if axis in options.axes() else 1 for axis, size in enumerate(full)]
    for name, tensor in given.items():
        pairs = list(zip(reversed(range(len(full))), reversed(tensor.shape), strict=False))
        if tensor.dim() > len(full) or any(size != 1 and size != full[a] for a, size in pairs):
            raise ValueError(
                f"{op}: {name} must broadcast to the input's shape {list(full)}, got"
                f" {list(tensor.shape)}"
            )
        for axis, size in pairs:
            shape[axis] = shape[axis] if size == 1 else size
    return operands._replace(
        **{n: t if list(t.shape) == shape else t.expand(shape) for n, t in given.items()}
    )


def _out_dtype(op: str, kind: int, operands: Operands, asked: torch.dtype | None) -> torch.dtype:
    terms = {"input": operands.input} | ({} if operands.add is None else {"add": operands.add})
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.is_nested:  # the op checks the others
            check_dense(op, terms)
        if term.dtype not in FLOATS:
            raise ValueError(
                f"{op}: {name} must be float16, bfloat16, float32 or float64, got {term.dtype}"
            )
    if asked is not None and asked not in FLOATS:
        raise ValueError(
            f"{op}: out_dtype must be float16, bfloat16, float32 or float64, got {asked!r}"
        )
    dtype = operands.sum_dtype()
    if operands.input.is_cuda and WIDENED_ON_CUDA[kind] and torch.is_autocast_enabled("cuda"):
        dtype = torch.promote_types(dtype, torch.float32)
    return dtype if asked is None else asked


def normalise(
    kind: int,
    operands: Operands,
    normalized_shape: int | Sequence[int],
    eps: float | None,
    dim: int | None,
    return_sum: bool,
    weight_offset: float,
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> Any:
    op, input = OP_NAMES[kind], operands.input
    dtype = _out_dtype(op, kind, operands, out_dtype)
    eps = default_eps(input.dtype) if eps is None else eps
    for name, number in (("eps", eps), ("weight_offset", weight_offset)):
        if not isinstance(number, (float, int, numbers.Real)):
            raise TypeError(f"{op}: {name} must be a number, got {type(number).__name__}")
    is_sequence = isinstance(normalized_shape, (tuple, list))
    shape: Any = tuple(normalized_shape) if is_sequence else (normalized_shape,)  # type: ignore[arg-type]

    # The kernels do not mix float64 with other dtypes.
    mixes = (dtype == torch.float64) != (input.dtype == torch.float64)
    computed = torch.promote_types(input.dtype, torch.float32) if mixes else dtype
    options = Options(
        kind,
        _first_axis(op, input, shape, dim),
        len(shape),
        float(eps),
        weight_offset=float(weight_offset),
        activation=activation_code(activation),
        out_dtype=FLOATS.index(computed),
        returns_sum=bool(return_sum),
    )
    if operands.scale is not None or operands.shift is not None:
        operands = _broadcast(op, operands, options)
    output, total = run_row_norm(operands, options)
    output = output.to(dtype) if mixes else output
    return (output, total) if return_sum else output
