"""Layers that have been called but have not run yet, and what each can still take in."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ridgeline._activation import NO_ACTIVATION, Activation
from ridgeline._norm.layer import FusedNorm
from ridgeline._norm.options import GATES
from ridgeline._torch import needs_grad


def _result_dtype(input: Tensor) -> torch.dtype:
    """Of an op that autocast runs in 16 bits."""
    device = input.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return input.dtype if input.dtype == torch.float64 else torch.get_autocast_dtype(device)
    return input.dtype


class Pending:
    layer: Any
    input: Tensor

    def run(self, obstacle: str) -> Tensor:
        raise NotImplementedError

    def plus(self, other: Any) -> "Pending | None":
        """The sum, if it can stay pending."""
        raise NotImplementedError

    def _is_plain_tensor(self, other: Any) -> bool:
        input = self.input
        return (
            type(other) in (Tensor, nn.Parameter, type(input))
            and other.device == input.device
            and other.layout == input.layout
        )


class PendingNorm(Pending):
    def __init__(
        self, layer: FusedNorm, input: Tensor, input_bias: Tensor | None, residual: Tensor | None
    ) -> None:
        self.layer = layer
        self.input = input
        self.input_bias = input_bias
        self.residual = residual

    def run(self, obstacle: str) -> Tensor:
        return self.layer._fused(
            self.input, self.input_bias, self.residual, NO_ACTIVATION, obstacle
        )

    def plus(self, other: Any) -> Pending | None:
        input = self.input
        if self.residual is not None or not self._is_plain_tensor(other):
            return None
        alike = other.shape == input.shape and other.dtype == input.dtype
        return PendingNorm(self.layer, input, self.input_bias, other) if alike else None

    def activated(self, activation: Activation) -> Tensor:
        return self.layer._fused(self.input, self.input_bias, self.residual, activation, None)

    def obstacle_to(self, activation: Activation) -> str | None:
        layer, input, slope = self.layer, self.input, activation.slope
        if slope is not None and not (
            slope.dim() <= 1
            and layer._has_batch_axis(input)
            and slope.dtype in (input.dtype, torch.float32)
            and _result_dtype(input) == input.dtype
        ):
            return "this PReLU would change the dtype, or has other channels"
        # Only a gate's backward does without the residual, which the model may yet overwrite.
        if self.residual is None or activation.code in GATES:
            return None
        if needs_grad((input, self.residual, layer.weight, layer.bias, self.input_bias, slope)):
            return "this activation's backward would need the residual unchanged"
        return None


class PendingConvolution(Pending):
    """It waits for a norm to take its bias, and with that any `embedding` of each sample."""

    def __init__(self, layer: Any, input: Tensor, embedding: Tensor | None) -> None:
        self.layer = layer
        self.input = input
        self.embedding = embedding

    def run(self, obstacle: str) -> Tensor:
        output = self.layer.forward(self.input)
        return output if self.embedding is None else output + self.embedding

    def plus(self, other: Any) -> Pending | None:
        input = self.input
        if self.embedding is not None or not self._is_plain_tensor(other):
            return None
        by_sample = (input.shape[0], self.layer.out_channels, *[1] * (input.dim() - 2))
        fits = other.shape == by_sample and other.dtype == _result_dtype(input)
        return PendingConvolution(self.layer, input, other) if fits else None

    def into(self, norm: FusedNorm) -> PendingNorm:
        layer, input = self.layer, self.input
        if not norm._takes_input_bias(input):
            return PendingNorm(norm, self.run(""), None, None)
        if layer.transposed:
            sizes = (layer.stride, layer.padding, layer.output_padding)
            transposed = getattr(functional, f"conv_transpose{input.dim() - 2}d")
            output = transposed(input, layer.weight, None, *sizes, layer.groups, layer.dilation)
        else:
            output = layer._conv_forward(input, layer.weight, None)
        bias = layer.bias if self.embedding is None else layer.bias + self.embedding.flatten(1)
        return PendingNorm(norm, output, bias, None)
