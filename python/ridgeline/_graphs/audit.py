"""Looks at each op of a capture before it runs, and stops at one that a replay would get wrong."""

import functools
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tag, Tensor

from ridgeline._graphs import values
from ridgeline._graphs.randomness import DRAWS_ON_HOST
from ridgeline._graphs.values import UnreplayableError, a_kind_of
from ridgeline._torch import internals

aten = torch.ops.aten

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_HOST = torch.device("cpu")
_MOST_FILLS = 16
_WAITS = "it waits for the GPU"


def users_place(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost line that is neither PyTorch's nor ours."""
    theirs = [f for f in frames if not any(map(Path(f.filename).is_relative_to, _LIBRARIES))]
    return f" ({theirs[-1].filename}:{theirs[-1].lineno})" if theirs else ""


def _tensors(items: Iterable[Any]) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, (list, tuple)):
            yield from _tensors(item)


def _written(op: Any, named: Mapping[str, Any]) -> Iterator[Tensor]:
    if Tag.inplace_view in op.tags:
        return _tensors(())
    names = set(internals.written_arguments(op))
    # The schemas of norms do not tell: PyTorch's never list these, and ours always do.
    if (updates := named.get("training", named.get("use_input_stats"))) is not None:
        names = names.union(_STATISTICS) if updates else names.difference(_STATISTICS)
    return _tensors(named.get(name) for name in names)


def _reads_values_back(op: Any, named: Mapping[str, Any]) -> bool:
    """For an op on the GPU, whether the host needs its result, if only for a size."""
    if "indices" in named and op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        indices = list(_tensors(named["indices"]))
        # `x[mask] = 0` becomes `masked_fill_`.
        fills = len(indices) == 1 and "values" in named and named["values"].is_cpu
        return not fills and any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    has_size = named.get("output_size") is not None
    return Tag.data_dependent_output in op.tags or (
        Tag.dynamic_output_shape in op.tags and not has_size
    )


def _is_small_upload(op: Any, named: Mapping[str, Any]) -> bool:
    if op is not internals.TO_COPY or named.get("device", _HOST).type == "cpu":
        return False
    return named["self"].is_cpu and named["self"].numel() <= _MOST_FILLS


def _filled(source: Tensor, non_blocking: bool = False, **options: Any) -> Tensor:
    """In place of a copy from the host, which would wait. The values go into the graph itself."""
    result = torch.empty_like(source, **options)
    for index in itertools.product(*map(range, source.shape)):
        result[index].fill_(source[index].to(result.dtype))
    return result


class Audit(internals.DispatchMode):
    """`state` has the storages that a snapshot watches, with their names."""

    def __init__(self, device: torch.device, state: Mapping[int, str]) -> None:
        super().__init__()
        self.obstacle: str | None = None
        """It is kept, since the model may catch the error."""
        self.unread_draws: list[Callable[[], object]] = []
        """Random numbers on the host that no op reads, as in a layer drop outside training."""
        self._device, self._state = device, state
        self._outside = dict(state)
        """What the call may read, but not write."""
        self._made: set[int] = set()

    def add_inputs(self, inputs: Iterable[Tensor]) -> None:
        storages = set(map(values.storage_of, inputs))
        self._outside |= dict.fromkeys(storages, "an input")
        self._made |= storages

    def is_captured(self, value: object) -> bool:
        """Whether it holds a tensor that only a replay would fill."""
        storages = map(values.storage_of, filter(values.is_in_memory, _tensors([value])))
        return any(each in self._made and each not in self._state for each in storages)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = dict(zip(internals.argument_names(op), args, strict=False)) | kwargs
        if self._is_new_draw_on_host(op, named):
            self.unread_draws.append(functools.partial(op, *args, **kwargs))
            # The result has no values, so any attempt to read it is noticed.
            return op(*args, **kwargs | {"device": "meta"})
        if obstacle := self._obstacle_to(op, named):
            self.obstacle = self.obstacle or obstacle + users_place(traceback.extract_stack())
            raise UnreplayableError(self.obstacle)
        result = _filled(*args, **kwargs) if _is_small_upload(op, named) else op(*args, **kwargs)
        self._made.update(map(values.storage_of, filter(values.is_in_memory, _tensors([result]))))
        return result

    def _is_new_draw_on_host(self, op: Any, named: Mapping[str, Any]) -> bool:
        return (
            Tag.nondeterministic_seeded in op.tags
            and named.get("device") == _HOST != self._device
            and not any(isinstance(each, (Tensor, torch.Generator)) for each in named.values())
        )

    def _obstacle_to(self, op: Any, named: Mapping[str, Any]) -> str | None:
        if op is aten.lift_fresh.default:  # from `torch.tensor`
            return None
        if "c10d" in op.namespace:
            return "it communicates with other ranks"
        tensors = list(_tensors(named.values()))
        for tensor in tensors:
            if tensor.is_meta and self.unread_draws:
                return DRAWS_ON_HOST
            if not values.is_in_memory(tensor):
                return f"it uses {a_kind_of(tensor)} that is not plain and dense"
            storage = values.storage_of(tensor)
            if tensor.numel() and storage not in self._made and storage not in self._outside:
                if tensor.device != self._device:
                    return f"it reads a tensor on {tensor.device}"
                return "it reads a tensor that is neither an argument nor an attribute"
        for tensor in _written(op, named):
            if tensor.numel() and (name := self._outside.get(values.storage_of(tensor))):
                return f"it writes to {name}"

        # Other ops take a single value on the host as a number.
        copies = op in (aten.copy_.default, internals.TO_COPY) and not _is_small_upload(op, named)
        devices = {t.device for t in tensors if copies or t.dim() or not t.is_cpu}
        if (target := named.get("device")) is not None:
            devices = {*(devices if copies else ()), target}
        kinds = {device.type for device in devices} or {"cpu"}
        if len(kinds) > 1:
            return f"{_WAITS}, to copy to or from the host"
        if kinds != {self._device.type}:
            is_random = Tag.nondeterministic_seeded in op.tags
            return DRAWS_ON_HOST if is_random else None
        if any(device.index not in (None, self._device.index) for device in devices):
            return "it uses another GPU"
        return _WAITS if _reads_values_back(op, named) else None
