"""Batch norm over the joined batch of a process group: one collective each way."""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.modules.batchnorm import SyncBatchNorm

from ridgeline._norm.autograd import (
    Gradients,
    in_order,
    save_for_backward,
    unpack,
    wanted_gradients,
)
from ridgeline._norm.options import NOT_RUNNING, gradient_bits, split_operands
from ridgeline._norm.running import mark_written, needs_plain_update, update
from ridgeline._torch import library, ops
from ridgeline._torch.errors import call_clearly

_share, _finish = ops.sync_norm_share.default, ops.sync_norm_finish.default
_grad = ops.sync_norm_grad.default

# They run only under _SyncNorm.
for _name in ("sync_norm_share", "sync_norm_finish", "sync_norm_grad"):
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")


def synchronises(layer: object) -> bool:
    return (
        isinstance(layer, SyncBatchNorm)
        and layer.training
        and distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size(layer.process_group) > 1
    )


class _SyncNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, (running, options, mask, ctx.group) = split_operands(arguments)
        share = call_clearly(_share, operands.input, mask)
        shares = share.new_empty((distributed.get_world_size(ctx.group), *share.shape[1:]))
        distributed.all_gather_into_tensor(shares, share, ctx.group)

        in_kernel = NOT_RUNNING if needs_plain_update(running) else running
        results: list[Tensor] = call_clearly(
            _finish, shares, True, *operands, *in_kernel, *options, True, mask
        )
        mark_written(in_kernel, options)
        if in_kernel is not running:
            mean, var, count = results[1]
            update(running, mean, var, count, options)
        save_for_backward(ctx, operands, results, options, mask)
        return results[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        operands, statistics, gates, mask = unpack(ctx, ctx.saved_tensors)
        share = statistics.new_empty((1, 3, grad.shape[1]))
        wanted = wanted_gradients(ctx)

        def run_stage(finish: bool, *offered: str) -> dict[str, Tensor]:
            names = [name for name in wanted if name in offered]
            arguments = (
                grad,
                *operands,
                statistics,
                gates,
                *ctx.options,
                gradient_bits(names),
                mask,
            )
            return dict(zip(names, call_clearly(_grad, share, finish, *arguments), strict=True))

        found = run_stage(False, "weight", "bias", "slope")
        if "input" in wanted:
            distributed.all_reduce(share, group=ctx.group)
        return in_order(ctx, grad, found | run_stage(True, "input", "residual"))


@torch.compiler.disable
def normalise_together(*arguments: Any) -> Tensor:
    """Takes the operands, the running statistics, the options, the mask and the process group."""
    return _SyncNorm.apply(*arguments)
