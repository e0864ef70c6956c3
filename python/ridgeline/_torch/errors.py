"""Errors that name the argument, in the types that callers catch."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ridgeline._torch import internals

_BAD_ARGUMENT = re.compile(r"(\w+_)?norm(_backward)?: |sparse_\w+: |RIDGELINE_[A-Z_]+")
_NO_KERNEL = re.compile(r"(?:Could not run '|.*registered for schema )ridgeline::(\w+)")
_DENSE = "a dense tensor on the CPU or a CUDA device"


def raise_clearly(error: RuntimeError) -> NoReturn:
    """Translates the errors of the dispatcher and of the binding."""
    message = str(error)
    if message.startswith("ridgeline: out of memory"):
        raise torch.OutOfMemoryError(message) from None
    # Older PyTorch turns the core's std::invalid_argument into ValueError by itself.
    if _BAD_ARGUMENT.match(message):
        raise ValueError(message) from None
    if "Expected a value of type" in message:
        raise TypeError(message.splitlines()[0]) from None
    if found := _NO_KERNEL.match(message):
        raise TypeError(f"{found[1]}: each input must be {_DENSE}") from None
    raise error


def call_clearly(op: Callable[..., Any], *args: Any) -> Any:
    """For callers that can spare a Python frame."""
    try:
        return op(*args)
    except RuntimeError as error:
        raise_clearly(error)


def is_dense(tensor: Tensor) -> bool:
    """Whether the kernels, or the shape functions, take its kind of storage."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and tensor.device.type in ("cpu", "cuda", "meta")
    )


def check_dense(op: str, tensors: Mapping[str, object]) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name} must be a Tensor, got {type(tensor).__name__}")
        if not is_dense(tensor):
            kind = "nested" if tensor.is_nested else f"{tensor.layout}, {tensor.dtype}"
            raise TypeError(f"{op}: {name} must be {_DENSE}, got {kind} on {tensor.device}")


def check_stand_ins(
    check: Callable[..., None], read: Iterable[Any], written: Iterable[Any], rest: Iterable[Any]
) -> None:
    """Lets the core validate a call whose own tensors have no memory to show it."""
    if is_compiling() or internals.is_tracing():
        return

    def stand_in(tensor: Any, dense: bool) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        shape = tensor.shape if dense else ()
        return torch.empty(shape, dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)

    with internals.without_transforms():
        tensors = [stand_in(t, False) for t in read] + [stand_in(t, True) for t in written]
        call_clearly(check, *tensors, *(stand_in(each, False) for each in rest))


def check_not_partly_meta(op: str, tensors: Iterable[Tensor | None]) -> None:
    """One meta tensor sends a call to its shape function, whose result nothing has written."""
    if len({tensor.is_meta for tensor in tensors if tensor is not None}) > 1:
        raise ValueError(f"{op}: all tensors must be on one device, but only some are on meta")
