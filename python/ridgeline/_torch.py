"""Loads the PyTorch binding, and holds what all its ops share."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

from ridgeline._library import library_path, load_module

try:
    import torch
    from torch.autograd import forward_ad
    from torch.compiler import is_compiling
except ModuleNotFoundError as missing:
    raise ImportError(
        "This part of Ridgeline needs PyTorch: pip install 'ridgeline[torch]'"
    ) from missing

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 10):
    raise ImportError(f"Ridgeline needs PyTorch 2.10 or later, found {torch.__version__}")
torch.ops.load_library(str(library_path("torch")))

_BAD_ARGUMENT = re.compile(r"(\w+_)?norm(_backward)?: |sparse_\w+: |RIDGELINE_(PLAN|CPU_ISA)")

Model = TypeVar("Model", bound=torch.nn.Module)

ops = torch.ops.ridgeline
library = torch.library.Library("ridgeline", "FRAGMENT")


def direct_call(name: str) -> Any:
    """Like the op, but it spares plain tensors the dispatcher. The compiler cannot trace it."""
    op = getattr(ops, name).default
    try:
        return getattr(load_module("torch", "ridgeline.direct"), name)(op)
    except AttributeError:  # this PyTorch has dropped a function that it needs
        return op


def needs_grad(operands: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for operand in operands:
            if getattr(operand, "requires_grad", False):
                return True
    return False


def needs_plain_ops() -> bool:
    """Whether torch.func, forward-mode autograd or the TorchScript tracer is at work."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def needs_plain_backward(grad: torch.Tensor) -> bool:
    """Whether this backward pass is itself being differentiated or batched."""
    return (
        torch.is_grad_enabled()
        or needs_plain_ops()
        or (not is_compiling() and torch._C._functorch.is_legacy_batchedtensor(grad))
    )


def check_stand_ins(
    check: Callable[..., None], read: Iterable[Any], written: Iterable[Any], scalars: Iterable[Any]
) -> None:
    """Lets the core validate a call whose own tensors have no memory to show it."""
    if is_compiling() or torch.jit._trace.is_tracing():
        return

    def stand_in(tensor: Any, dense: bool) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        shape = tensor.shape if dense else ()
        return torch.empty(shape, dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

    with torch._C._DisableFuncTorch():
        tensors = [stand_in(t, False) for t in read] + [stand_in(t, True) for t in written]
        call_clearly(check, *tensors, *scalars)


def check_not_partly_meta(op: str, tensors: Iterable[torch.Tensor | None]) -> None:
    """One meta tensor sends a call to its shape function, whose result nothing has written."""
    if len({tensor.is_meta for tensor in tensors if tensor is not None}) > 1:
        raise ValueError(f"{op}: all tensors must be on one device, but only some are on meta")


def call_clearly(op: Callable[..., Any], *args: Any) -> Any:
    """For callers that can spare a Python frame."""
    try:
        return op(*args)
    except RuntimeError as error:
        raise_clearly(error)


def check_model(function: str, model: object, argument: str = "model") -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"{function}: {argument} must be a torch.nn.Module, got {type(model).__name__}"
        )


def excluded_modules(
    function: str, model: torch.nn.Module, names: Iterable[str]
) -> set[torch.nn.Module]:
    by_name = dict(model.named_modules(remove_duplicate=False))
    modules: set[torch.nn.Module] = set()
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"{function}: exclude must hold names, got {type(name).__name__}")
        if name not in by_name:
            raise ValueError(f"{function}: exclude must name modules of the model, got {name!r}")
        modules.update(by_name[name].modules())
    return modules


def raise_clearly(error: RuntimeError) -> NoReturn:
    """Gives the dispatcher's and the binding's errors the types that callers catch."""
    message = str(error)
    if message.startswith("ridgeline: out of memory"):
        raise torch.OutOfMemoryError(message) from None
    # Older PyTorch turns the core's std::invalid_argument into ValueError by itself.
    if _BAD_ARGUMENT.match(message):
        raise ValueError(message) from None
    if "Expected a value of type" in message:
        raise TypeError(message.splitlines()[0]) from None
    raise error
