"""Layer and RMS norm in plain PyTorch ops, which every transform can differentiate and batch.

This serves torch.func, forward-mode autograd, derivatives above the first, and tensor subclasses.
"""

import torch
from torch import Tensor

from ridgeline._activation import activate, through_activation
from ridgeline._row_norm.options import FLOATS, LAYER, Operands, Options


class _Steps:
    """The values on the way from the sum to the activation's input, `z`."""

    def __init__(self, operands: Operands, options: Options) -> None:
        x, weight, bias, input_bias, add, scale, shift = operands
        self.dtype = torch.promote_types(x.dtype, torch.float32)
        self.axes = options.axes()
        self.trailing = (1,) * (x.dim() - 1 - self.axes[-1])

        x = x.to(self.dtype)
        x = x if add is None else x + add.to(self.dtype)
        x = x if input_bias is None else x + self.by_column(input_bias)
        self.sum = x.to(operands.sum_dtype())
        x = self.sum.to(self.dtype) if add is not None or options.returns_sum else x

        x = x - self.mean(x) if options.kind == LAYER else x
        variance = self.mean(x * x) + options.eps
        self.floored = variance < options.min_deviation**2 if options.min_deviation else None
        if self.floored is not None:
            variance = variance.masked_fill(self.floored, options.min_deviation**2)
        self.inverse = variance.rsqrt()
        self.y = x * self.inverse

        self.gain = None if weight is None else self.by_column(weight) + options.weight_offset
        self.factor = None if scale is None else scale.to(self.dtype) + options.scale_offset
        affine = _times(self.y, self.gain)
        self.affine = affine if bias is None else affine + self.by_column(bias)
        z = _times(self.affine, self.factor)
        self.z = z if shift is None else z + shift.to(self.dtype)

    def by_column(self, parameter: Tensor) -> Tensor:
        return parameter.to(self.dtype).reshape(*parameter.shape, *self.trailing)

    def mean(self, values: Tensor) -> Tensor:
        return values.mean(self.axes, keepdim=True)

    def sum_to(self, terms: Tensor, parameter: Tensor | None) -> Tensor | None:
        if parameter is None:
            return None
        return terms.sum_to_size(*parameter.shape, *self.trailing).reshape(parameter.shape)


def _times(values: Tensor, factor: Tensor | None) -> Tensor:
    return values if factor is None else values * factor


def normalise(operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    """The output and the sum."""
    steps = _Steps(operands, options)
    output = activate(steps.z, options.activation, options.negative_slope)
    return output.to(FLOATS[options.out_dtype]), steps.sum


def gradients(
    grad_output: Tensor, grad_sum: Tensor | None, saved: Operands, summed: bool, options: Options
) -> Operands:
    """As differentiable functions of what was saved. Autograd casts them."""
    operands = saved._replace(input_bias=None) if summed else saved
    steps = _Steps(operands, options._replace(returns_sum=False))
    grad = grad_output.to(steps.dtype)
    dz = through_activation(grad, steps.z, options.activation, options.negative_slope)
    d_affine = _times(dz, steps.factor)
    dy = _times(d_affine, steps.gain)
    along = steps.mean(dy * steps.y)
    along = along if steps.floored is None else along.masked_fill(steps.floored, 0)
    dx = ((dy - steps.mean(dy) if options.kind == LAYER else dy) - steps.y * along) * steps.inverse
    dx = dx if grad_sum is None else dx + grad_sum
    return Operands(
        input=dx,
        weight=steps.sum_to(d_affine * steps.y, saved.weight),
        bias=steps.sum_to(d_affine, saved.bias),
        input_bias=steps.sum_to(dx, saved.input_bias),
        add=dx,
        scale=None if saved.scale is None else (dz * steps.affine).sum_to_size(saved.scale.shape),
        shift=None if saved.shift is None else dz.sum_to_size(saved.shift.shape),
    )


def gradients_of_sum(grad_sum: Tensor, saved: Operands, options: Options) -> Operands:
    """Where the output was not used."""
    grad_bias = None
    if saved.input_bias is not None:
        others = [axis for axis in range(grad_sum.dim()) if axis not in options.axes()]
        grad_bias = grad_sum.sum(others, dtype=saved.input_bias.dtype) if others else grad_sum
    return Operands(grad_sum, input_bias=grad_bias, add=grad_sum)
