"""A packed 2:4 matrix, and the ways in and out of it."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ridgeline._sparse.operands import layer_linear
from ridgeline._sparse.ops import DTYPES, Form, check_weight_dtype, form_of
from ridgeline._torch import ops
from ridgeline._torch.errors import call_clearly

_ADVICE = (
    "Use its to_dense(), call ridgeline.sparse.densify(model) first, or name its layer in"
    " sparsify's exclude"
)


class _Advising(type):
    def __format__(cls, specification: str) -> str:
        """Where other libraries refuse the class, as PEFT's DoRA does, their message then helps."""
        return format(f"{cls!r} (ridgeline.sparse.densify makes dense weights)", specification)


class SparseWeight(metaclass=_Advising):
    """A 2:4 matrix in the kernels' packing, which is private. `compress` makes one."""

    __module__ = "ridgeline.sparse"  # the name that pickles keep
    __slots__ = ("__weakref__", "_form", "_packed", "_scale")  # so `weight.data = ...` is an error

    def __init__(self, _packed: Tensor, _form: Form, _scale: Tensor | None = None) -> None:
        # Only a quantised layer's weight has a scale, and only `F.linear` uses it.
        self._packed, self._form, self._scale = _packed, _form, _scale

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._form[2:])

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self._form[1]]

    @property
    def device(self) -> torch.device:
        return self._packed.device

    @property
    def nbytes(self) -> int:
        return self._packed.numel()

    def to(self, device: torch.device | str | int) -> "SparseWeight":
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"SparseWeight.to takes a device, got {device!r}")
        return SparseWeight(self._packed.to(device), self._form)

    def clone(self) -> "SparseWeight":
        return SparseWeight(self._packed.clone(), self._form)

    def to_dense(self) -> Tensor:
        return call_clearly(ops.sparse_to_dense, self._packed, self._form)

    def __repr__(self) -> str:
        return f"SparseWeight(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "SparseWeight":
        return self.clone()

    def __getstate__(self) -> dict[str, Any]:
        values, bitmask = to_bitmask(self)
        # Plain pickle cannot load float8 tensors.
        return {"compressed": values.view(torch.uint8), "bitmask": bitmask, "dtype": values.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = state["compressed"].view(state["dtype"])
        weight = from_bitmask(values, state["bitmask"])
        self._packed, self._form, self._scale = weight._packed, weight._form, None

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a SparseWeight has no {name}. {_ADVICE}")

    def __matmul__(self, other: object) -> NoReturn:
        raise TypeError(f"@ does not take a SparseWeight. {_ADVICE}")

    __rmatmul__ = __matmul__

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        """Some models pass a layer's weight to `F.linear` themselves."""
        if function is not torch.nn.functional.linear:
            name = getattr(function, "__name__", function)
            raise TypeError(f"{name} does not take a SparseWeight. {_ADVICE}")
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        weight = named["weight"]
        return layer_linear(
            named["input"], weight._packed, weight._form, named.get("bias"), weight._scale
        )


torch.serialization.add_safe_globals([SparseWeight])


def _matrix(function: str, weight: Tensor) -> Tensor:
    if not isinstance(weight, Tensor):
        raise TypeError(f"{function}: weight must be a tensor, got {type(weight).__name__}")
    if weight.dim() != 2:
        raise ValueError(
            f"{function}: weight must be a matrix, got the shape {tuple(weight.shape)}"
        )
    check_weight_dtype(function, "weight", weight.dtype)
    return weight.detach()


def prune(weight: Tensor) -> Tensor:
    """Keeps the two largest magnitudes of each four in a row. Ties keep the first.

    The result is a new tensor, with no gradient. NaN is refused.
    """
    return call_clearly(ops.sparse_prune, _matrix("sparse_prune", weight))


def compress(weight: Tensor) -> SparseWeight:
    """Packs a matrix that has at most two non-zeros in each four of a row, and refuses others."""
    packed = call_clearly(ops.sparse_compress, _matrix("sparse_compress", weight))
    return SparseWeight(packed, form_of(weight.dtype, *weight.shape))


def to_bitmask(weight: SparseWeight) -> tuple[Tensor, Tensor]:
    """The kept values and the bitmask of the `sparse-24-bitmask` layout."""
    return call_clearly(ops.sparse_to_bitmask, weight._packed, weight._form)


def from_bitmask(values: Tensor, bitmask: Tensor) -> SparseWeight:
    packed = call_clearly(ops.sparse_from_bitmask, values, bitmask)
    return SparseWeight(packed, form_of(values.dtype, values.shape[0], 2 * values.shape[1]))


def cast(weight: SparseWeight, dtype: torch.dtype) -> SparseWeight:
    if dtype == weight.dtype:
        return weight
    values, bitmask = to_bitmask(weight)
    return from_bitmask(values.to(dtype), bitmask)
