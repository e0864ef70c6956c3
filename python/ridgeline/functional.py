"""The norms of `torch.nn.functional` with an activation and an add fused in, and weight norm.

`activation` is None, "relu", "leaky_relu", "silu", "gelu", "relu6" or "hardswish". Results have the
input's layout.

Instance, batch and group norm compute
`activation(norm(input + input_bias) * weight + bias + residual)`, in the input's dtype. A tensor as
`negative_slope` makes leaky ReLU a PReLU. `residual` has the input's shape and dtype, and
`input_bias` is (C,) or (N, C). `mask` is bool, (N, 1, ...) or broadcastable to it, and true where
the input is valid. Statistics count only those values, and the result is zero elsewhere.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ridgeline._activation import activation_named as _activation_named
from ridgeline._norm import options as _options
from ridgeline._norm.route import run_norm as _run_norm
from ridgeline._row_norm import options as _rows
from ridgeline._row_norm.arguments import normalise as _normalise_rows
from ridgeline._weight_norm import route as _weights

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch
    from torch import Tensor

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
    "weight_norm",
    "weight_norm_many",
]


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float | Tensor = 0.01,
    residual: Tensor | None = None,
    input_bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Normalises each channel of each sample. `weight` and `bias` are (C,) or (N, C)."""
    code, number, slope = _activation_named(activation, negative_slope)
    options = _options.Options(_options.INSTANCE, 1, use_input_stats, eps, code, number)
    running = _running(running_mean, running_var, momentum)
    operands = _options.Operands(input, weight, bias, residual, input_bias, slope)
    return _run_norm(operands, running, options, mask)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float | Tensor = 0.01,
    residual: Tensor | None = None,
    input_bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Normalises each channel over the whole batch. `weight` and `bias` are (C,)."""
    code, number, slope = _activation_named(activation, negative_slope)
    options = _options.Options(_options.BATCH, 1, training, eps, code, number)
    running = _running(running_mean, running_var, momentum)
    operands = _options.Operands(input, weight, bias, residual, input_bias, slope)
    return _run_norm(operands, running, options, mask)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float | Tensor = 0.01,
    residual: Tensor | None = None,
    input_bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Normalises each group of channels of each sample. `weight` and `bias` are (C,) or (N, C)."""
    code, number, slope = _activation_named(activation, negative_slope)
    options = _options.Options(_options.GROUP, num_groups, True, eps, code, number)
    operands = _options.Operands(input, weight, bias, residual, input_bias, slope)
    return _run_norm(operands, _options.NOT_RUNNING, options, mask)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
    input_bias: Tensor | None = None,
    add: Tensor | None = None,
    return_sum: bool = False,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Normalises over the last axes, or over the one that `dim` names.

        sum = input + input_bias + add
        result = activation((norm(sum) * (weight_offset + weight) + bias) * (1 + scale) + shift)

    `input_bias` is shaped like `weight`, and `add` like the input. `scale` and `shift` broadcast
    against it. With `return_sum` it returns `(result, sum)`. `out_dtype` defaults to what PyTorch's
    function gives for `sum`.
    """
    operands = _rows.Operands(input, weight, bias, input_bias, add, scale, shift)
    settings = (normalized_shape, eps, dim, return_sum, weight_offset, activation, out_dtype)
    return _normalise_rows(_rows.LAYER, operands, *settings)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    dim: int | None = None,
    input_bias: Tensor | None = None,
    add: Tensor | None = None,
    return_sum: bool = False,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """As `layer_norm`, but it divides by the root mean square, and subtracts no mean."""
    operands = _rows.Operands(input, weight, bias, input_bias, add, scale, shift)
    settings = (normalized_shape, eps, dim, return_sum, weight_offset, activation, out_dtype)
    return _normalise_rows(_rows.RMS, operands, *settings)


def weight_norm(v: Tensor, g: Tensor, dim: int | None = 0, *, eps: float = 0.0) -> Tensor:
    """`g * v / (norm(v) + eps)`, the norm taken over every axis but `dim`.

    As in PyTorch, `dim=None` and `dim=-1` mean the whole tensor, while -2 counts from the end.
    """
    return _weights.weights([v], [g], [_weights.dim_code(dim)], eps)[0]


def weight_norm_many(
    vs: Sequence[Tensor], gs: Sequence[Tensor], dims: Sequence[int | None], *, eps: float = 0.0
) -> list[Tensor]:
    """`weight_norm` of many weights on one device, in a few launches and one autograd node.

    The v and g of a result that is not used get no gradient.
    """
    if not len(vs) == len(gs) == len(dims):
        raise ValueError(
            "weight_norm_many: vs, gs and dims must have one length, got"
            f" {len(vs)}, {len(gs)} and {len(dims)}"
        )
    codes = [_weights.dim_code(dim) for dim in dims]
    return list(_weights.weights(list(vs), list(gs), codes, eps)) if codes else []


def _running(mean: Tensor | None, var: Tensor | None, momentum: float) -> _options.Running:
    if momentum is None:
        raise TypeError("momentum must be a number, got None")
    return _options.Running(mean, var, None, momentum)
