"""What a pending layer, RMS or frozen norm can take in, and how it then runs.

Before it come a convolution's bias or a sum. After it come a scale and a shift, or for frozen batch
norm a residual, and then an activation and a cast. Its axes may be permuted on the way.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ridgeline._accelerate import norms, readers, symbols
from ridgeline._accelerate.algebra import FROZEN
from ridgeline._accelerate.formulas import Formula
from ridgeline._activation import NO_ACTIVATION, Activation
from ridgeline._norm.frozen import Constants, frozen_norm
from ridgeline._norm.options import GATES
from ridgeline._row_norm.options import FLOATS, Operands
from ridgeline._row_norm.route import run_row_norm
from ridgeline._torch import internals
from ridgeline._torch.errors import is_dense

Work = Any
"""A `Pending`."""

_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
METHODS = (*symbols.AXIS_METHODS, *_CASTS, "to", "type_as")
"""Those of a tensor that pending work may take in."""


def _mix(first: torch.dtype, second: torch.dtype) -> bool:
    """Whether one kernel takes both."""
    return second in FLOATS and (first == torch.float64) == (second == torch.float64)


def _is_operand(work: Work, term: Any) -> bool:
    return (
        type(term) in (Tensor, nn.Parameter)
        and is_dense(term)
        and term.device == work.input.device
        and _mix(work.input.dtype, term.dtype)
    )


def _axis(work: Work) -> int:
    if work.axis is not None:
        return work.axis
    return 1 if work.formula is None else work.formula.options.first_axis


def _dtype(work: Work) -> torch.dtype:
    return work.dtype or FLOATS[work.formula.options.out_dtype]


def takes_before(formula: Formula, work: Work) -> bool:
    """Whether it can take in a convolution's bias, or a sum."""
    options = formula.options
    if work.residual is not None:  # only those kernels add quickly
        last = options.first_axis + options.axis_count - 1
        return options.kind != FROZEN and work.input.stride(last) == 1
    bias = work.input_bias
    return bias is None or (
        options.kind != FROZEN
        and (options.first_axis, options.axis_count, bias.dim()) == (_axis(work), 1, 1)
        and _mix(work.input.dtype, bias.dtype)
    )


def take_scale(work: Work, factor: Any) -> bool:
    options, shape = work.formula.options, work.input.shape
    if options.kind == FROZEN or work.scale is not None or work.activation is not None:
        return False
    if not _is_operand(work, factor) or not 0 < factor.dim() <= len(shape):
        return False
    sizes = (1,) * (len(shape) - factor.dim()) + factor.shape
    row = range(_axis(work), _axis(work) + options.axis_count)
    if any(size != shape[axis] and (size != 1 or axis in row) for axis, size in enumerate(sizes)):
        return False
    work.scale, work.dtype = factor, torch.promote_types(_dtype(work), factor.dtype)
    return True


def take_term(work: Work, term: Any, in_place: bool) -> bool:
    """A shift after a scale, or frozen batch norm's residual."""
    if work.activation is not None or not _is_operand(work, term):
        return False
    if work.formula.options.kind == FROZEN:
        if work.residual is not None or term.shape != work.input.shape:
            return False
        work.residual = term
    else:
        if work.scale is None or work.shift is not None or term.shape != work.scale.shape:
            return False
        work.shift = term
    work.dtype = _dtype(work) if in_place else torch.promote_types(_dtype(work), term.dtype)
    return True


def take_activation(work: Work, activation: Activation) -> bool:
    known = activation.code in GATES or work.formula.options.kind != FROZEN
    if work.activation is not None or activation.slope is not None or not known:
        return False
    # Backward would need the shift, and one as large as the input may yet be written to.
    is_large = work.shift is not None and work.shift.shape == work.input.shape
    if is_large and torch.is_grad_enabled():
        return False
    work.activation = activation
    return True


def take_permutation(work: Work, method: str, arguments: Sequence[Any]) -> bool:
    """Permutes the input instead. `work` may also be a convolution's output."""
    if work.layer is None:
        movable = work.residual is None and (work.input_bias is None or work.input_bias.dim() == 1)
    else:
        movable = work.formula is not None and work.sum is None and work.scale is None
        movable = (
            movable and work.formula.options.kind != FROZEN and work.formula.options.axis_count == 1
        )
    order = symbols.permutation(method, arguments, work.input.dim()) if movable else None
    if order is None:
        return False
    others = [axis for axis in order if axis != _axis(work)]
    if work.formula is not None and work.formula.options.contiguous and others != sorted(others):
        return False
    work.input, work.axis = work.input.permute(order), order.index(_axis(work))
    return True


def take_cast(work: Work, method: str, arguments: Sequence[Any]) -> bool:
    """The work must then be done at once: what follows would see rounded values."""
    match method, arguments:
        case _, [] if method in _CASTS:
            dtype = _CASTS[method]
        case "to", [torch.dtype() as dtype]:
            pass
        case "to" | "type_as", [other] if _is_operand(work, other):
            dtype = other.dtype
        case _:
            return False
    if work.formula is None or not _mix(work.input.dtype, dtype):
        return False
    work.dtype = dtype
    return True


def narrow_for(work: Work, callee: Any) -> None:
    """Writes the dtype that the result's only reader would cast it to."""
    if work.formula is None or not internals.is_any_autocast_enabled():
        return
    device = work.input.device.type
    if (
        _dtype(work) == torch.float32
        and torch.is_autocast_enabled(device)
        and readers.casts_input(callee)
    ):
        work.dtype = torch.get_autocast_dtype(device)


def run(work: Work, reason: norms.Reason) -> Tensor:
    options, activation = work.formula.options, work.activation or NO_ACTIVATION
    parameters, total = work.formula.parameters(work.layer), work.sum
    if options.kind == FROZEN:
        constants = Constants(*parameters, options.eps)  # type: ignore[call-arg]
        output = frozen_norm(work.input, work.residual, constants, activation, _dtype(work))
    else:
        scale, shift = (
            each
            if each is None or each.dim() == work.input.dim()
            else each[(None,) * (work.input.dim() - each.dim())]
            for each in (work.scale, work.shift)
        )
        add = None if total is None else total.residual
        options = options._replace(
            first_axis=_axis(work),
            activation=activation.code,
            negative_slope=activation.negative_slope,
            out_dtype=FLOATS.index(_dtype(work)),
            returns_sum=total is not None and total.shared,
        )
        operands = Operands(work.input, *parameters, work.input_bias, add, scale, shift)  # type: ignore[call-arg]
        output, summed = run_row_norm(operands, options)
        if options.returns_sum:
            total.result = summed
    adds = total is not None or work.residual is not None
    cast = _dtype(work).itemsize < FLOATS[work.formula.options.out_dtype].itemsize
    call = (activation.code, adds, int(work.input_bias is not None), "", reason)
    norms.note(work.layer, *call, work.scale is not None, cast)
    return output
