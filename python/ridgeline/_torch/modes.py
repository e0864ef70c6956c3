"""What PyTorch is doing around a call, which decides the call's route."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ridgeline._torch import internals

# Their handlers run any function as it is, and only carry metadata or a default device along.
_PASS_THROUGH = ("torch.", "torchvision.tv_tensors.", "monai.data.meta_tensor")
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def needs_grad(operands: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for operand in operands:
            if getattr(operand, "requires_grad", False):
                return True
    return False


def needs_plain_ops() -> bool:
    """Whether torch.func, forward-mode autograd or the TorchScript tracer is at work."""
    return internals.is_transforming() or internals.is_tracing()


def needs_plain_backward(grad: Tensor) -> bool:
    """Whether this backward pass is itself being differentiated or batched."""
    return (
        torch.is_grad_enabled()
        or needs_plain_ops()
        or (not is_compiling() and internals.is_batched_gradient(grad))
    )


def _has_own_handler(kind: type) -> bool:
    handler = getattr(kind, "__torch_function__", None)
    return handler is not None and not (handler.__module__ or "torch.").startswith(_PASS_THROUGH)


def in_users_mode() -> bool:
    """Whether a `TorchFunctionMode` may give PyTorch's functions a meaning of its own."""
    modes = () if is_dynamo_compiling() else internals.function_modes()
    return any(_has_own_handler(type(mode)) for mode in modes)


def is_stand_in(tensor: Tensor) -> bool:
    """Whether it has no values of its own, as a tracer's has not."""
    return tensor.is_meta or type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH


def expects_pytorch_functions(*tensors: Any) -> bool:
    """Whether a tensor subclass may do so."""
    for kind in [type(t) for t in tensors if type(t) not in (Tensor, nn.Parameter, type(None))]:
        if _has_own_handler(kind):
            return True
        # Such as DTensor. The tracers' own tensors take any op.
        dispatch = getattr(kind, "__torch_dispatch__", _PLAIN_DISPATCH)
        if dispatch is not _PLAIN_DISPATCH and not kind.__module__.startswith("torch._subclasses"):
            return True
    return False
