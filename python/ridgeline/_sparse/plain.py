"""The product in plain PyTorch ops, for torch.func and forward-mode autograd."""

import torch
from torch import Tensor

from ridgeline._activation import activate
from ridgeline._sparse.ops import DTYPES, LEAKY_SLOPE, Options
from ridgeline._torch import ops


def _largest(dtype: torch.dtype) -> float:
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """As the kernels do: half to even, and saturating for integers and float8."""
    if not dtype.is_floating_point:
        return values.round().clamp(-_largest(dtype) - 1, _largest(dtype)).to(dtype)
    if dtype.itemsize == 1:
        values = values.clamp(-_largest(dtype), _largest(dtype))
    return values.to(dtype)


def quantize_rows(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Eight-bit values, and a column of float32 scales: each row's peak takes the largest value."""
    wide = matrix.detach().float()
    peaks = wide.abs().amax(-1, keepdim=True) if wide.shape[-1] else wide.sum(-1, keepdim=True)
    scales = (peaks / _largest(dtype)).clamp_min(torch.finfo(torch.float32).tiny)
    return narrow(wide / scales, dtype), scales


def per_token(scale: Tensor, like: Tensor) -> Tensor:
    return scale.reshape(()) if scale.numel() == 1 else scale.reshape(*like.shape[:-1], 1)


def linear(
    input: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    input_scale: Tensor | None,
    options: Options,
) -> Tensor:
    dense = ops.sparse_to_dense(packed, options.form)
    wide = torch.float32 if dense.is_floating_point() else torch.float64  # exact for integers
    x = input.to(wide)
    if options.quantize:
        values, scales = quantize_rows(input, dense.dtype)
        x = x + (values.to(wide) * scales - x).detach()
    with torch.autocast(input.device.type, enabled=False):
        z = x @ dense.to(wide).T * options.scale
    if weight_scale is not None:
        z = z * weight_scale.to(wide).reshape(-1)
    if input_scale is not None:
        z = z * per_token(input_scale, z)
    if bias is not None:
        z = z + bias.to(wide).reshape(z.shape[-1])
    return narrow(activate(z, options.activation, LEAKY_SLOPE), DTYPES[options.out_dtype])
