"""What the ops return, for tracing and for the meta device."""

from typing import Any

import torch
from torch import Tensor

from ridgeline._norm.options import BATCH, GATES, GROUP, Options
from ridgeline._torch import check_not_partly_meta, library


@torch.library.register_fake("ridgeline::norm", lib=library)
def _norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    input_bias: Tensor | None,
    slope: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *scalars: Any,
) -> list[Tensor]:
    small = (weight, bias, input_bias, slope, running_mean, running_var)
    check_not_partly_meta("norm", (input, residual, *small))
    options, save = Options(*scalars[:-1]), scalars[-1]
    results = [torch.empty_like(input)]
    if save:
        samples = 1 if options.kind == BATCH else input.shape[0]
        groups = options.groups if options.kind == GROUP else input.shape[1]
        wide = torch.promote_types(input.dtype, torch.float32)
        results.append(input.new_empty((2, samples, groups), dtype=wide))
        if residual is not None and options.activation in GATES:
            words = (input.numel() * input.element_size() + 63) // 64
            results.append(input.new_empty(4 * words, dtype=torch.uint8))
    return results


@torch.library.register_fake("ridgeline::norm_tracking", lib=library)
def _norm_tracking(*args: Any) -> Any:
    return _norm(*args[:8], *args[10:])


@torch.library.register_fake("ridgeline::check_norm", lib=library)
def _check_norm(*args: Any) -> None:
    return None


@torch.library.register_fake("ridgeline::norm_grad", lib=library)
def _norm_grad(grad_output: Tensor, input: Tensor, *rest: Any) -> list[Tensor]:
    check_not_partly_meta("norm_backward", (grad_output, input, *rest[:7]))
    weight, bias, _, input_bias, _, statistics = rest[:6]
    by_channel = statistics.new_empty(input.shape[1])
    return [
        torch.empty_like(input) if like is input else like.new_empty(like.shape)
        for bit, like in enumerate((input, weight, bias, input, input_bias, by_channel))
        if like is not None and rest[-1] >> bit & 1
    ]
