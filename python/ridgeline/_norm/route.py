"""Picks the route for one call of a norm."""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

import ridgeline._norm.shapes  # noqa: F401
from ridgeline._activation import activate
from ridgeline._norm import plain
from ridgeline._norm.autograd import eager_norm, norm_tracking
from ridgeline._norm.options import BATCH, GROUP, Operands, Options, Running
from ridgeline._norm.running import needs_plain_update, update, update_under_transform
from ridgeline._torch import check_stand_ins, needs_grad, needs_plain_ops, ops, raise_clearly


def normalise(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    input_bias: Tensor | None,
    slope: Tensor | None,
    running: Running,
    options: Options,
) -> Tensor:
    if torch._C._is_any_autocast_enabled():
        input_bias, slope = under_autocast(input_bias, input), under_autocast(slope, input)
        if options.kind == GROUP:
            weight, bias = under_autocast(weight, input), under_autocast(bias, input)
    if input_bias is not None and options.kind == BATCH and _is_per_sample(input_bias, input):
        input, input_bias = _with_bias_added(input, input_bias), None
    operands = (input, weight, bias, residual, input_bias, slope)
    result: Any
    if has_torch_function(operands):
        result = handle_torch_function(normalise, operands, *operands, running, options)
    elif needs_plain_ops():
        result = _with_plain_ops(operands, running, options)
    elif torch.compiler.is_compiling():
        result = _without_mutation(operands, running, options)
    else:
        try:
            if needs_plain_update(running):
                result = _without_mutation(operands, running, options)
            elif needs_grad(operands):
                result = eager_norm(*operands, running, options)
            else:
                result = norm_tracking(*operands, *running, *options, False)[0]
        except RuntimeError as error:
            raise_clearly(error)
    return result


def _is_per_sample(input_bias: object, input: object) -> TypeGuard[Tensor]:
    """Batch norm's kernels do not tell samples apart. What is malformed is theirs to report."""
    return (
        isinstance(input_bias, Tensor)
        and isinstance(input, Tensor)
        and input_bias.dim() == 2
        and input_bias.shape == input.shape[:2]
        and input_bias.dtype in (input.dtype, torch.float32)
    )


def _with_bias_added(input: Tensor, input_bias: Tensor) -> Tensor:
    spread = input_bias.reshape(*input_bias.shape, *[1] * (input.dim() - 2))
    return input + spread.to(input.dtype)


def under_autocast(parameter: Tensor | None, input: Tensor) -> Tensor | None:
    """Autocast lets PyTorch's layers mix 16-bit parameters with input of another dtype."""
    if (
        isinstance(parameter, Tensor)
        and parameter.dtype in (torch.float16, torch.bfloat16)
        and parameter.dtype != getattr(input, "dtype", None)
        and torch.is_autocast_enabled(parameter.device.type)
    ):
        return parameter.float()
    return parameter


def _without_mutation(operands: Operands, running: Running, options: Options) -> Tensor:
    """For the compiler, and for a cumulative average, whose rate stays on the device."""
    tracks = options.use_input_stats and running.mean is not None
    # An exported program may be called with gradients on.
    save = tracks or needs_grad(operands) or torch.compiler.is_exporting()
    results: list[Tensor] = ops.norm(*operands, running.mean, running.var, *options, save)
    if tracks:
        update(running, results[1][0], results[1][1], operands[0].numel())
    return results[0]


def _with_plain_ops(operands: Operands, running: Running, options: Options) -> Tensor:
    input = operands[0]
    check_stand_ins(ops.check_norm, operands, running[:2], options)
    frozen = None
    if not options.use_input_stats and running.mean is not None and running.var is not None:
        frozen = (running.mean.detach().clone(), running.var.detach().clone())
    normalised = plain.Normalised(operands, frozen, options)
    if options.use_input_stats and running.mean is not None:
        mean, var = normalised.mean.flatten(1), normalised.var.flatten(1)
        update_under_transform(running, mean, var, input.numel())
    output = activate(normalised.affine(), options.activation, normalised.negative_slope)
    return plain.ungrouped(output, input)
