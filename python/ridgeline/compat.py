"""The names of tools that Ridgeline replaces, so that only an import has to change."""

from ridgeline import _activation
from ridgeline import nn as _nn
from ridgeline._norm import options as _options
from ridgeline._norm.running import mark_written as _mark_written
from ridgeline._profiler.script import ScriptProfile
from ridgeline._sparse.cusparselt import _cslt_compress, _cslt_sparse_mm, _cslt_sparse_mm_search
from ridgeline._torch import ops as _ops
from ridgeline._torch.errors import call_clearly as _call_clearly
from ridgeline._weight_norm import route as _weights

import torch  # isort: skip  (after the binding, which explains a missing PyTorch)

__all__ = [
    "InstanceNorm3dNVFuser",
    "ScriptProfile",
    "_cslt_compress",
    "_cslt_sparse_mm",
    "_cslt_sparse_mm_search",
    "instance_norm_nvfuser_backward",
    "instance_norm_nvfuser_forward",
    "weight_norm_bwd",
    "weight_norm_fwd",
]


class InstanceNorm3dNVFuser(_nn.InstanceNorm3d):
    """The layer that Apex removed."""


def _present(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None or tensor.dim() == 0 else tensor


def _instance_norm(use_input_stats: bool, eps: float) -> _options.Options:
    return _options.Options(_options.INSTANCE, 1, use_input_stats, eps, _activation.NONE, 0.0)


@torch.no_grad()
def instance_norm_nvfuser_forward(
    input: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    run_mean: torch.Tensor | None,
    run_var: torch.Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    channels_last: bool = False,
) -> list[torch.Tensor]:
    """Returns `[out, mean, invstd]`, the last two shaped (N, C), and records no gradient.

    A 0-dimensional tensor means absent. With `channels_last` the input is shaped (N, ..., C).
    """
    x = input.movedim(-1, 1) if channels_last else input
    operands = _options.Operands(x, _present(weight), _present(bias))
    running = _options.Running(_present(run_mean), _present(run_var), None, momentum)
    options = _instance_norm(use_input_stats, eps)
    out, (mean, var) = _call_clearly(
        _ops.norm_tracking.default, *operands, *running, *options, True
    )
    _mark_written(running, options)
    return [out.movedim(1, -1) if channels_last else out, mean, (var + eps).rsqrt()]


@torch.no_grad()
def instance_norm_nvfuser_backward(
    input: torch.Tensor,
    grad_output: torch.Tensor,
    weight: torch.Tensor | None,
    run_mean: torch.Tensor | None,
    run_var: torch.Tensor | None,
    save_mean: torch.Tensor,
    save_invstd: torch.Tensor,
    use_input_stats: bool,
    eps: float,
    channels_last: bool = False,
) -> list[torch.Tensor]:
    """Returns `[grad_input, grad_weight, grad_bias]`, from what the forward call returned.

    The saved tensors already hold the running statistics and eps, where those were used. Without
    a weight, the last two are the float32 gradients that a weight of ones would get.
    """
    if channels_last:
        input, grad_output = input.movedim(-1, 1), grad_output.movedim(-1, 1)
    if eps < 0:
        raise ValueError(f"instance_norm_nvfuser_backward: eps must not be negative, got {eps}")
    for name, saved in (("save_mean", save_mean), ("save_invstd", save_invstd)):
        if saved.shape != input.shape[:2]:
            raise ValueError(
                f"instance_norm_nvfuser_backward: {name} must have the shape"
                f" {tuple(input.shape[:2])}, got {tuple(saved.shape)}"
            )
    weight = _present(weight)
    if weight is None:
        weight = save_mean.new_ones(input.shape[1])
    statistics = torch.stack([save_mean, save_invstd.reciprocal().square()])
    # The bias does not enter these gradients: only its shape and dtype are needed.
    operands = (grad_output, *_options.Operands(input, weight, weight), statistics, None)
    wanted = _options.gradient_bits(["input", "weight", "bias"])
    dx, dw, db = _call_clearly(
        _ops.norm_grad.default, *operands, *_instance_norm(use_input_stats, 0.0), wanted
    )
    return [dx.movedim(1, -1) if channels_last else dx, dw, db]


def _wide_norms(norms: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """These functions keep norms in float32, but the kernels keep a float64 v's in float64."""
    return norms.double() if (v.dtype, norms.dtype) == (torch.float64, torch.float32) else norms


@torch.no_grad()
def weight_norm_fwd(
    w_out: torch.Tensor, norms_out: torch.Tensor, v: torch.Tensor, g: torch.Tensor, dim: int | None
) -> None:
    """Writes the weight to `w_out`, and the norms of `v` to `norms_out`: float32, shaped like g."""
    norms = _wide_norms(norms_out, v)
    _call_clearly(torch.ops.ridgeline.weight_norm_out, w_out, norms, v, g, _weights.dim_code(dim))
    if norms is not norms_out:
        norms_out.copy_(norms)


@torch.no_grad()
def weight_norm_bwd(
    grad_v_out: torch.Tensor,
    grad_g_out: torch.Tensor,
    grad_w: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    norms: torch.Tensor,
    dim: int | None,
) -> None:
    """Writes the gradients of `v` and `g` to the first two arguments."""
    _call_clearly(
        torch.ops.ridgeline.weight_norm_grad_out,
        grad_v_out,
        grad_g_out,
        grad_w,
        v,
        g,
        _wide_norms(norms, v),
        _weights.dim_code(dim),
    )
