"""The norms in plain PyTorch ops, which every transform can differentiate and batch.

This serves torch.func, forward-mode autograd, derivatives above the first, and tensor subclasses.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ridgeline._activation import activate, through_activation
from ridgeline._norm.options import BATCH, GROUP, Operands, Options, Running


class Normalised:
    """An input with its statistics, seen as (N, groups, channels of a group, spatial...)."""

    def __init__(
        self,
        operands: Operands,
        frozen: tuple[Tensor, Tensor] | None,
        options: Options,
        mask: Tensor | None,
    ) -> None:
        input, self.weight, self.bias, self.residual, input_bias, slope = operands
        self.dtype = torch.promote_types(input.dtype, torch.float32)
        channels = input.shape[1]
        groups = options.groups if options.kind == GROUP else channels
        self.split = (groups, channels // max(groups, 1))
        self.spatial = (1,) * (input.dim() - 2)
        self.axes = [0] * (options.kind == BATCH) + list(range(2, input.dim() + 1))

        self.negative_slope: float | Tensor = options.negative_slope
        if slope is not None:
            self.negative_slope = self.per_channel(slope.expand(channels))

        self.valid = self.count = None
        if mask is not None:
            self.valid = mask.expand(input.shape[0], 1, *input.shape[2:]).unsqueeze(1)
            self.count = self.valid.sum(self.axes, keepdim=True).to(self.dtype) * self.split[1]

        x = self.grouped(input)
        x = x if input_bias is None else x + self.per_channel(input_bias)
        if frozen is not None:
            self.mean, self.var = (self.per_channel(statistic) for statistic in frozen)
        elif self.count is not None:
            self.mean = self.average(x)
            self.var = self.average((x - self.mean).square()).masked_fill(self.count == 0, 1)
        elif x.numel() == 0:
            self.mean = self.var = torch.ones_like(x.sum(self.axes, keepdim=True))
        else:
            self.var, self.mean = torch.var_mean(x, self.axes, correction=0, keepdim=True)
        self.inverse_deviation = (self.var + options.eps).rsqrt()
        self.values = (x - self.mean) * self.inverse_deviation

    def grouped(self, tensor: Tensor) -> Tensor:
        shape = (tensor.shape[0], *self.split, *tensor.shape[2:])
        return self.unpadded(tensor.to(self.dtype).reshape(shape))

    def unpadded(self, tensor: Tensor) -> Tensor:
        """With zeros in the padding, which may hold NaN."""
        return tensor if self.valid is None else torch.where(self.valid, tensor, 0)

    def average(self, tensor: Tensor) -> Tensor:
        """Over each statistic's valid values."""
        if self.count is None:
            return tensor.mean(self.axes, keepdim=True)
        return self.unpadded(tensor).sum(self.axes, keepdim=True) / self.count.clamp(min=1)

    def per_channel(self, tensor: Tensor) -> Tensor:
        samples = tensor.shape[0] if tensor.dim() == 2 else 1
        return tensor.to(self.dtype).reshape(samples, *self.split, *self.spatial)

    def affine(self) -> Tensor:
        weight, bias, residual = self.weight, self.bias, self.residual
        z = self.values if weight is None else self.values * self.per_channel(weight)
        z = z if bias is None else z + self.per_channel(bias)
        return z if residual is None else z + self.grouped(residual)

    def sum_to(self, terms: Tensor, parameter: Tensor) -> Tensor:
        sums = terms.sum_to_size(self.per_channel(parameter).shape)
        return sums.reshape(parameter.shape).to(parameter.dtype)


def ungrouped(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.reshape(like.shape).to(like.dtype)


def gradients(
    grad_output: Tensor,
    operands: Operands,
    statistics: Tensor,
    open_gates: Tensor | None,
    options: Options,
    mask: Tensor | None,
) -> Operands:
    """Of the operands, as differentiable functions of them all. The slope's is by channel."""
    input, weight, bias, _, input_bias, slope = operands
    frozen = None if options.use_input_stats else (statistics[0], statistics[1])
    normalised = Normalised(operands, frozen, options, mask)
    z = normalised.affine() if open_gates is None else normalised.grouped(open_gates)
    dy = normalised.grouped(grad_output)
    dz = through_activation(dy, z, options.activation, normalised.negative_slope)

    values = normalised.values
    scaled = dz if weight is None else dz * normalised.per_channel(weight)
    if frozen is None:
        along = normalised.average(scaled * values)
        scaled = scaled - normalised.average(scaled) - values * along
    dx = normalised.unpadded(scaled * normalised.inverse_deviation)
    grad_slope = None
    if slope is not None:
        grad_slope = normalised.sum_to(dy * z.masked_fill(z > 0, 0), slope.expand(input.shape[1]))
    return Operands(
        input=ungrouped(dx, input),
        weight=None if weight is None else normalised.sum_to(dz * values, weight),
        bias=None if bias is None else normalised.sum_to(dz, bias),
        residual=ungrouped(dz, input),
        input_bias=None if input_bias is None else normalised.sum_to(dx, input_bias),
        slope=grad_slope,
    )


def _spread(parameter: Tensor, input: Tensor, axis: int = 1) -> Tensor:
    return parameter.reshape(*parameter.shape, *[1] * (input.dim() - 1 - axis)).to(input.dtype)


def with_bias_added(input: Tensor, bias: Tensor, axis: int = 1) -> Tensor:
    """`bias` is (C,) or (N, C), and `axis` is that of the channels."""
    return input + _spread(bias, input, axis)


def with_pytorch_functions(operands: Operands, running: Running, options: Options) -> Tensor:
    """For a tensor subclass, which knows those and not ours."""
    x, weight, bias, residual, input_bias, slope = operands
    x = x if input_bias is None else with_bias_added(x, input_bias)
    per_sample = any(each is not None and each.dim() == 2 for each in (weight, bias))
    scale, shift = (None, None) if per_sample else (weight, bias)
    if options.kind == GROUP:
        z = functional.group_norm(x, options.groups, scale, shift, options.eps)
    else:
        momentum = running.momentum
        if running.batches is not None:
            running.batches.add_(1)
            momentum = 1 / float(running.batches) if momentum is None else momentum
        norm = functional.batch_norm if options.kind == BATCH else functional.instance_norm
        scalars = (options.use_input_stats, momentum or 0.0, options.eps)
        z = norm(x, running.mean, running.var, scale, shift, *scalars)
    if per_sample:
        z = z if weight is None else z * _spread(weight, z)
        z = z if bias is None else with_bias_added(z, bias)
    z = z if residual is None else z + residual
    negative_slope = options.negative_slope if slope is None else _spread(slope, z)
    return activate(z, options.activation, negative_slope)
