"""Batch norm over the joined batch of a process group: one collective each way."""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from ridgeline._activation import NONE, Activation
from ridgeline._norm.autograd import (
    BIAS,
    INPUT,
    RESIDUAL,
    SLOPE,
    WEIGHT,
    save_for_backward,
    saved_tensors,
)
from ridgeline._norm.layer import FusedBatchNorm, FusedNorm
from ridgeline._norm.options import BATCH, NOT_RUNNING, Options
from ridgeline._norm.route import under_autocast
from ridgeline._norm.running import needs_plain_update, update_from_shares
from ridgeline._torch import call_clearly, check_model, library, ops

_share, _finish = ops.sync_norm_share.default, ops.sync_norm_finish.default
_grad = ops.sync_norm_grad.default

# They run only under _SyncNorm.
for _name in ("sync_norm_share", "sync_norm_finish", "sync_norm_grad"):
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")


class _SyncNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        operands, (running, options, ctx.group) = arguments[:6], arguments[6:]
        share = call_clearly(_share, operands[0])
        shares = share.new_empty((distributed.get_world_size(ctx.group), *share.shape[1:]))
        distributed.all_gather_into_tensor(shares, share, ctx.group)

        in_kernel = NOT_RUNNING if needs_plain_update(running) else running
        results: list[Tensor] = call_clearly(
            _finish, shares, True, *operands, *in_kernel, *options, True
        )
        if in_kernel is not running:
            update_from_shares(running, results[1], shares)
        save_for_backward(ctx, operands, results, options)
        return results[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, options, needs = saved_tensors(ctx), ctx.options, ctx.needs_input_grad
        share = saved[6].new_empty((1, 3, grad.shape[1]))

        def run_stage(finish: bool, *bits: int) -> dict[int, Tensor]:
            wanted = [bit for bit in bits if needs[bit.bit_length() - 1]]
            found = call_clearly(_grad, share, finish, grad, *saved, *options, sum(wanted))
            return dict(zip(wanted, found, strict=True))

        found = run_stage(False, WEIGHT, BIAS, SLOPE)
        if needs[0]:
            distributed.all_reduce(share, group=ctx.group)
        if options.activation == NONE:
            found |= run_stage(True, INPUT) | {RESIDUAL: grad}
        else:
            found |= run_stage(True, INPUT, RESIDUAL)
        return tuple(found.get(1 << index) if need else None for index, need in enumerate(needs))


@torch.compiler.disable
def normalise_together(*arguments: Any) -> Tensor:
    """Takes the operands, the running statistics, the options and the process group."""
    return _SyncNorm.apply(*arguments)


class FusedSyncBatchNorm(FusedBatchNorm, nn.SyncBatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        negative_slope: float | Tensor = 0.01,
        **newer: Any,
    ) -> None:
        arguments = (num_features, eps, momentum, affine, track_running_stats, process_group)
        nn.SyncBatchNorm.__init__(self, *arguments, device, dtype, **newer)
        self._set_activation(activation, negative_slope)

    def _has_company(self) -> bool:
        return (
            self.training
            and distributed.is_available()
            and distributed.is_initialized()
            and distributed.get_world_size(self.process_group) > 1
        )

    def _takes_input_bias(self, input: Tensor) -> bool:
        # Its gradient cancels only in the sum over all ranks.
        return not self._has_company()

    def _normalise(
        self, input: Tensor, input_bias: Tensor | None, residual: Tensor | None, then: Activation
    ) -> Tensor:
        if not self._has_company():
            return super()._normalise(input, input_bias, residual, then)
        self._check_input_dim(input)
        slope = under_autocast(then.slope, input)
        weight, bias, running = self._tensors_in_use()
        operands = (input, weight, bias, residual, input_bias, slope)
        options = Options(BATCH, 1, True, self.eps, then.code, then.negative_slope)
        return normalise_together(*operands, running, options, self.process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """As PyTorch's, but it makes layers of this class, and they keep their activations."""
        check_model("convert_sync_batchnorm", module, "module")
        norms = {
            norm: name or "the module"
            for name, norm in module.named_modules()
            if isinstance(norm, nn.modules.batchnorm._BatchNorm)
        }
        for norm, name in norms.items():
            if obstacle := _obstacle(norm):
                raise ValueError(f"convert_sync_batchnorm: {name} {obstacle}")
        made: dict[Any, nn.Module] = {norm: cls._like(norm, process_group) for norm in norms}
        for parent in list(module.modules()):
            for name, child in parent._modules.items():
                parent._modules[name] = made.get(child, child)
        return made.get(module, module)

    @classmethod
    def _like(cls, norm: nn.Module, process_group: Any) -> nn.Module:
        """It shares the tensors and hooks of `norm`, so their handles still work."""
        layer = object.__new__(cls)
        vars(layer).update(vars(norm))
        layer.process_group = process_group
        if layer._ridgeline_swapped_from is not None:
            layer._ridgeline_swapped_from = nn.SyncBatchNorm
        return layer


def _obstacle(norm: nn.Module) -> str | None:
    if isinstance(norm, nn.modules.lazy.LazyModuleMixin):
        return "is lazy: run the model once first"
    if nn.utils.parametrize.is_parametrized(norm):
        return "is parametrized: convert the model before that"
    known = (FusedNorm.forward, nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward)
    if "forward" in vars(norm) or type(norm).forward not in known:
        return (
            "has its own forward, which would be lost: use its library's conversion, and then"
            " ridgeline.accelerate"
        )
    return None
