"""Picks the route for one call of a norm."""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function, has_torch_function

import ridgeline._norm.shapes  # noqa: F401
from ridgeline._activation import activate
from ridgeline._norm import plain
from ridgeline._norm.autograd import eager_norm
from ridgeline._norm.options import (
    BATCH,
    GROUP,
    OP_NAMES,
    Operands,
    Options,
    Running,
    split_operands,
)
from ridgeline._norm.running import mark_written, needs_plain_update, update, update_under_transform
from ridgeline._torch import internals, native, ops
from ridgeline._torch.errors import check_dense, check_stand_ins, raise_clearly
from ridgeline._torch.modes import expects_pytorch_functions, needs_grad, needs_plain_ops


def run_norm(
    operands: Operands, running: Running, options: Options, mask: Tensor | None = None
) -> Tensor:
    usable = native is not None and mask is None and not is_compiling()
    if usable and (output := native.run_norm(operands, running, options)) is not None:
        return output
    check_mask(mask, options)
    tensors = (*operands, mask)
    if not has_torch_function(tensors):
        return _route(operands, running, options, mask)
    if not expects_pytorch_functions(*tensors):
        return handle_torch_function(normalise, tensors, *operands, running, options, mask)
    if mask is not None:  # which none of PyTorch's norms takes
        return _with_plain_ops(operands, running, options, mask)
    return plain.with_pytorch_functions(operands, running, options)


def check_mask(mask: Any, options: Options) -> None:
    """Its shape and its device are the core's to check."""
    if mask is None or isinstance(mask, torch.fx.Proxy):
        return
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{OP_NAMES[options.kind]}: mask must be a bool Tensor, got {found}")


def normalise(*arguments: Any) -> Tensor:
    """What a tensor subclass is handed. Pickled FX graphs name it, so it must keep its place."""
    operands, rest = split_operands(arguments)
    return run_norm(operands, *rest)


def _route(operands: Operands, running: Running, options: Options, mask: Tensor | None) -> Tensor:
    if not is_compiling():
        named = operands._asdict() | {"mask": mask}
        given = {name: t for name, t in named.items() if t is not None}
        check_dense(OP_NAMES[options.kind], {"input": operands.input} | given)
    if internals.is_any_autocast_enabled():
        operands = under_autocast(operands, options)
    if options.kind == BATCH and _is_per_sample(operands.input_bias, operands.input):
        input = plain.with_bias_added(operands.input, operands.input_bias)
        operands = operands._replace(input=input, input_bias=None)
    if needs_plain_ops():
        return _with_plain_ops(operands, running, options, mask)
    if is_compiling():
        return _without_mutation(operands, running, options, mask)
    try:
        if needs_plain_update(running) or internals.may_mutate_saved_tensors():
            return _without_mutation(operands, running, options, mask)
        if needs_grad(operands):
            output = eager_norm(*operands, running, options, mask)
        else:
            output = ops.norm_tracking.default(*operands, *running, *options, False, mask)[0]
    except RuntimeError as error:
        raise_clearly(error)
    mark_written(running, options)
    return output


def _is_per_sample(input_bias: Tensor | None, input: Tensor) -> TypeGuard[Tensor]:
    """Batch norm's kernels do not tell samples apart. What is malformed is theirs to report."""
    return (
        input_bias is not None
        and input_bias.dim() == 2
        and input_bias.shape == input.shape[:2]
        and input_bias.dtype in (input.dtype, torch.float32)
    )


def under_autocast(operands: Operands, options: Options) -> Operands:
    """Autocast lets PyTorch's layers mix 16-bit parameters with input of another dtype."""
    for name in ("input_bias", "slope", *(("weight", "bias") if options.kind == GROUP else ())):
        tensor = getattr(operands, name)
        if (
            tensor is not None
            and tensor.dtype in (torch.float16, torch.bfloat16)
            and tensor.dtype != operands.input.dtype
            and torch.is_autocast_enabled(tensor.device.type)
        ):
            operands = operands._replace(**{name: tensor.float()})
    return operands


def _without_mutation(
    operands: Operands, running: Running, options: Options, mask: Tensor | None
) -> Tensor:
    """For the compiler, and for a cumulative average, whose rate stays on the device."""
    tracks = options.use_input_stats and (running.mean is not None or running.batches is not None)
    # An exported program may be called with gradients on.
    save = tracks or needs_grad(operands) or internals.is_exporting()
    results: list[Tensor] = ops.norm(*operands, running.mean, running.var, *options, save, mask)
    if tracks:
        elements = operands.input.numel() if mask is None else results[1][2]
        update(running, results[1][0], results[1][1], elements, options)
    return results[0]


def _with_plain_ops(
    operands: Operands, running: Running, options: Options, mask: Tensor | None
) -> Tensor:
    input = operands.input
    check_stand_ins(ops.check_norm, operands, (running.mean, running.var), (*options, mask))
    frozen = None
    if not options.use_input_stats and running.mean is not None and running.var is not None:
        frozen = (running.mean.detach().clone(), running.var.detach().clone())
    normalised = plain.Normalised(operands, frozen, options, mask)
    if options.use_input_stats:
        mean, var = normalised.mean.flatten(1), normalised.var.flatten(1)
        elements = input.numel() if normalised.count is None else normalised.count.flatten(1)
        update_under_transform(running, mean, var, elements, options)
    output = activate(normalised.affine(), options.activation, normalised.negative_slope)
    return plain.ungrouped(normalised.unpadded(output), input)
