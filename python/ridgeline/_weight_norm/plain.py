"""Weight norm in plain PyTorch ops, for torch.func and derivatives above the first."""

import torch
from torch import Tensor


class Slices:
    """v in the dtype of the arithmetic, and its norms, shaped to broadcast."""

    def __init__(self, v: Tensor, dim: int) -> None:
        self.v = v.to(torch.promote_types(v.dtype, torch.float32))
        kept = None if dim == -1 else dim % v.dim()
        self.shape = [size if axis == kept else 1 for axis, size in enumerate(v.shape)]
        squares = self.v.square().sum_to_size(self.shape)
        # The square root never sees zero, where its derivative would be infinite.
        zero = squares == 0
        self.nonzero_norm = squares.masked_fill(zero, 1).sqrt()
        self.norm = self.nonzero_norm.masked_fill(zero, 0)

    def scale(self, g: Tensor, eps: float) -> Tensor:
        return g.to(self.v.dtype).reshape(self.shape) / (self.norm + eps)


def weight(v: Tensor, g: Tensor, dim: int, eps: float) -> Tensor:
    slices = Slices(v, dim)
    return (slices.v * slices.scale(g, eps)).to(v.dtype)


def gradients(grad: Tensor, v: Tensor, g: Tensor, dim: int, eps: float) -> tuple[Tensor, Tensor]:
    slices = Slices(v, dim)
    grad = grad.to(slices.v.dtype)
    grad_g = (grad * slices.v).sum_to_size(slices.shape) / (slices.norm + eps)
    grad_v = (grad - slices.v * (grad_g / slices.nonzero_norm)) * slices.scale(g, eps)
    return grad_v.to(v.dtype), grad_g.reshape(g.shape).to(g.dtype)
