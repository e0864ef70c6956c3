"""A graph writes to the same memory at each replay, so the caller gets a copy of its result."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ridgeline._graphs import values
from ridgeline._graphs.values import UnreplayableError, a_kind_of

_TOLERANCE = 0.05
"""Of a tensor's largest value. The check is for work that a capture missed, not for rounding."""


def _leaves(value: Any, kept: Mapping[int, Any], seen: set[int]) -> Iterator[Any]:
    is_shared = id(value) in kept or isinstance(value, (type, torch.Size))
    if is_shared or values.is_constant(value):
        yield value
    elif isinstance(value, Tensor):
        if not values.is_in_memory(value) or vars(value):
            raise UnreplayableError(f"it returns {a_kind_of(value)} that is not plain and dense")
        if value.grad_fn is not None:
            raise UnreplayableError("it returns a tensor with a gradient")
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, (tuple, list, dict)):
            items = value.values() if isinstance(value, dict) else value
        elif hasattr(value, "__dict__") and not callable(value):
            items = ()
        else:
            raise UnreplayableError(f"it returns {a_kind_of(value)}")
        for item in (*items, *getattr(value, "__dict__", {}).values()):
            yield from _leaves(item, kept, seen)


def _is_close(found: Any, expected: Any) -> bool:
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)):
        return found is expected or values.constant_key(found) == values.constant_key(expected)
    if (found.shape, found.dtype, found.device) != (
        expected.shape,
        expected.dtype,
        expected.device,
    ):
        return False
    if (equal := torch.equal(found, expected)) or not found.is_floating_point():
        return equal
    found, expected = found.float(), expected.float()
    bound = _TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, expected, rtol=0, atol=bound, equal_nan=True)


class Result:
    """What a call returned. `kept` holds the model's own objects, which are not to be copied."""

    def __init__(self, value: Any, kept: Mapping[int, Any]) -> None:
        self._value = value
        self._leaves = list(_leaves(value, kept, set()))
        distinct = {id(leaf): leaf for leaf in self._leaves}
        self._kept = {key: leaf for key, leaf in distinct.items() if key in kept}
        self._tensors = {
            key: leaf
            for key, leaf in distinct.items()
            if isinstance(leaf, Tensor) and key not in kept
        }

    def copy(self) -> Any:
        copies = {key: tensor.clone() for key, tensor in self._tensors.items()}
        if id(self._value) in copies:
            return copies[id(self._value)]
        return copy.deepcopy(self._value, self._kept | copies)

    def is_close_to(self, other: "Result") -> bool:
        return len(self._leaves) == len(other._leaves) and all(
            map(_is_close, self._leaves, other._leaves)
        )
