"""Updates running statistics with plain ops, on the routes where the kernel does not."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ridgeline._norm.options import BATCH, Options, Running
from ridgeline._torch import internals
from ridgeline._torch.modes import needs_plain_ops


def needs_plain_update(running: Running) -> bool:
    # `model.type(dtype)` casts the counter too, and it counts even without statistics.
    odd_counter = running.batches is not None and (
        running.batches.dtype != torch.int64 or running.mean is None
    )
    return running.momentum is None or odd_counter


def mark_written(running: Running, options: Options) -> None:
    """Tells autograd of a kernel's writes. Like PyTorch, it leaves out batch norm's statistics."""
    written = (running.batches,) if options.kind == BATCH else (running.mean, running.var)
    if options.use_input_stats and written[0] is not None:
        torch.autograd.graph.increment_version(written)  # type: ignore[arg-type]


def update(
    running: Running, mean: Tensor, var: Tensor, elements: int | Tensor, options: Options
) -> None:
    """`mean` and the biased `var` are (samples, channels), taken over `elements` in all.

    With a mask, or over several ranks, `elements` is a tensor: the count of each statistic.
    """
    if isinstance(elements, Tensor):
        _update_counted(running, mean, var, elements, options)
        return
    if elements == 0:
        return
    rate: Tensor | float | None = running.momentum
    if running.batches is not None:
        running.batches.add_(1)
        if rate is None:
            rate = running.batches.to(mean.dtype).reciprocal()
    if running.mean is None or running.var is None or rate is None or running.momentum == 0:
        return
    count = elements // mean.numel()
    _blend(running.mean, mean.detach().mean(0), rate, options)
    _blend(running.var, (var.detach() * count / (count - 1)).mean(0), rate, options)


def _update_counted(
    running: Running, mean: Tensor, var: Tensor, count: Tensor, options: Options
) -> None:
    """Only the device knows which samples had any values, and only those count."""
    rate: Tensor | float | None = running.momentum
    if running.batches is not None:
        running.batches.add_(count.any())
        if rate is None:
            rate = running.batches.clamp(min=1).to(count.dtype).reciprocal()
    if running.mean is None or running.var is None or rate is None or running.momentum == 0:
        return
    samples = count.sign().sum(0)
    unbiased = var * count / (count - 1).clamp(min=1)
    for old, new in ((running.mean, mean), (running.var, unbiased)):
        _blend(old, new.detach().sum(0) / samples.clamp(min=1), samples.sign() * rate, options)


def _blend(old: Tensor, new: Tensor, rate: Tensor | float, options: Options) -> None:
    unmarked = options.kind == BATCH and not (is_compiling() or needs_plain_ops())
    with torch.no_grad():
        (old.data if unmarked else old).copy_((1 - rate) * old.to(new.dtype) + rate * new)


def update_under_transform(
    running: Running, mean: Tensor, var: Tensor, elements: int | Tensor, options: Options
) -> None:
    """torch.func.grad forbids writes to captured tensors, yet PyTorch's batch norm makes these."""
    if not is_compiling():
        tensors = (running.mean, running.var, running.batches, mean, var, elements)
        bare: list[Any] = [internals.untracked(t) if isinstance(t, Tensor) else t for t in tensors]
        if not any(isinstance(t, Tensor) and internals.is_transformed(t) for t in bare):
            own_mean, own_var, batches, mean, var, elements = bare
            running = Running(own_mean, own_var, batches, running.momentum)
            with internals.without_transforms():
                return update(running, mean, var, elements, options)
    return update(running, mean, var, elements, options)
