"""Updates running statistics with plain ops, on the routes where the kernel does not."""

import torch
from torch import Tensor
from torch._C import _functorch

from ridgeline._norm.options import Running


def needs_plain_update(running: Running) -> bool:
    # `model.type(dtype)` casts the counter too.
    counts_in_floats = running.batches is not None and running.batches.dtype != torch.int64
    return running.momentum is None or counts_in_floats


def update(running: Running, mean: Tensor, var: Tensor, elements: int) -> None:
    """`mean` and the biased `var` are (samples, channels), taken over `elements` in all."""
    if running.mean is None or running.var is None or elements == 0:
        return
    rate: Tensor | float | None = running.momentum
    if running.batches is not None:
        running.batches.add_(1)
        if rate is None:
            rate = running.batches.to(mean.dtype).reciprocal()
    if rate is None or running.momentum == 0:
        return
    count = elements // mean.numel()
    with torch.no_grad():
        for old, new in ((running.mean, mean), (running.var, var * count / (count - 1))):
            old.copy_((1 - rate) * old.to(new.dtype) + rate * new.detach().mean(0))


def update_from_shares(running: Running, statistics: Tensor, shares: Tensor) -> None:
    """For synchronised batch norm, where only the device knows how many values there were."""
    if running.mean is None or running.var is None or running.batches is None:
        return
    count = shares[:, 0].sum(0)
    running.batches.add_(count.any())
    rate: Tensor | float | None = running.momentum
    if rate is None:
        rate = running.batches.clamp(min=1).to(count.dtype).reciprocal()
    rate = count.sign() * rate
    mean, var = statistics[:, 0]
    for old, new in ((running.mean, mean), (running.var, var * count / (count - 1).clamp(min=1))):
        old.copy_(old.to(new.dtype).lerp(new, rate))


def _untracked(tensor: Tensor) -> Tensor:
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def update_under_transform(running: Running, mean: Tensor, var: Tensor, elements: int) -> None:
    """torch.func.grad forbids writes to captured tensors, yet PyTorch's batch norm makes these."""
    if not torch.compiler.is_compiling():
        tensors = [t if t is None else _untracked(t) for t in running[:3]]
        bare = _untracked(mean), _untracked(var)
        wrapped = _functorch.is_functorch_wrapped_tensor
        if not any(t is not None and wrapped(t) for t in (*tensors, *bare)):
            with torch._C._DisableFuncTorch():
                bare_running = Running(tensors[0], tensors[1], tensors[2], running.momentum)
                return update(bare_running, *bare, elements)
    return update(running, mean, var, elements)
