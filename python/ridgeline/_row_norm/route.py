"""Picks the route for one call of layer or RMS norm."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

import ridgeline._row_norm.autograd  # noqa: F401
from ridgeline._row_norm import plain
from ridgeline._row_norm.options import OP_NAMES, Operands, Options
from ridgeline._torch import internals, native, ops
from ridgeline._torch.errors import call_clearly, check_dense, check_stand_ins
from ridgeline._torch.modes import expects_pytorch_functions, needs_grad, needs_plain_ops


def run_row_norm(operands: Operands, options: Options) -> tuple[Tensor, Any]:
    """The output, and the sum if the options ask for it."""
    usable = native is not None and not is_compiling()
    if usable and (results := native.run_row_norm(operands, options)) is not None:
        return results
    if expects_pytorch_functions(*operands):
        return plain.normalise(operands, options)
    if not is_compiling():
        given = {name: tensor for name, tensor in operands._asdict().items() if tensor is not None}
        check_dense(OP_NAMES[options.kind], given)
    if needs_plain_ops():
        check_stand_ins(ops.check_row_norm, operands, (), options)
        return plain.normalise(operands, options)
    # An exported program may be called with gradients on.
    arguments = (*operands, *options, needs_grad(operands) or internals.is_exporting())
    op = ops.row_norm.default
    results = op(*arguments) if is_compiling() else call_clearly(op, *arguments)
    return results[0], results[1] if options.returns_sum else None
