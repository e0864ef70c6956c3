"""What the ops return, for tracing and for the meta device."""

from typing import Any

import torch
from torch import Tensor

from ridgeline._norm.options import (
    BATCH,
    GATES,
    GROUP,
    gradient_bits,
    split_operands,
    split_options,
)
from ridgeline._torch import library
from ridgeline._torch.errors import check_not_partly_meta


@torch.library.register_fake("ridgeline::norm", lib=library)
def _norm(*arguments: Any) -> list[Tensor]:
    operands, (mean, var, *rest) = split_operands(arguments)
    options, save, mask = split_options(rest)
    check_not_partly_meta("norm", (*operands, mean, var, mask))
    input = operands.input
    results = [torch.empty_like(input)]
    if save:
        samples = 1 if options.kind == BATCH else input.shape[0]
        groups = options.groups if options.kind == GROUP else input.shape[1]
        wide = torch.promote_types(input.dtype, torch.float32)
        fields = 3 if mask is not None and options.use_input_stats else 2
        results.append(input.new_empty((fields, samples, groups), dtype=wide))
        if operands.residual is not None and options.activation in GATES:
            words = (input.numel() * input.element_size() + 63) // 64
            results.append(input.new_empty(4 * words, dtype=torch.uint8))
    return results


@torch.library.register_fake("ridgeline::norm_tracking", lib=library)
def _norm_tracking(*arguments: Any) -> Any:
    operands, (mean, var, _batches, _momentum, *scalars) = split_operands(arguments)
    return _norm(*operands, mean, var, *scalars)


@torch.library.register_fake("ridgeline::check_norm", lib=library)
def _check_norm(*arguments: Any) -> None:
    return None


@torch.library.register_fake("ridgeline::norm_grad", lib=library)
def _norm_grad(grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    operands, (statistics, gates, *rest) = split_operands(arguments)
    _, wanted, mask = split_options(rest)
    check_not_partly_meta("norm_backward", (grad_output, *operands, statistics, gates, mask))
    input = operands.input
    models = operands._replace(residual=input, slope=statistics.new_empty(input.shape[1]))
    return [
        torch.empty_like(input) if like is input else like.new_empty(like.shape)
        for name, like in models._asdict().items()
        if like is not None and wanted & gradient_bits([name])
    ]
