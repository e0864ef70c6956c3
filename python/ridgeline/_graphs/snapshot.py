"""A model as it was when its graphs were captured, to notice when they no longer describe it."""

import collections
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ridgeline._graphs import values
from ridgeline._graphs.contents import COLLECTIONS, Contents, is_same, joined
from ridgeline._torch import internals, native

_IRRELEVANT = set(vars(nn.Module())) - {
    internals.PARAMETERS,
    internals.BUFFERS,
    internals.CHILDREN,
    internals.FORWARD_HOOKS,
    internals.FORWARD_PRE_HOOKS,
}
_NOT_FOLLOWED = (
    types.ModuleType,
    types.FunctionType,
    staticmethod,
    classmethod,
    *weakref.ProxyTypes,
)
_HEAP_TYPE = 1 << 9  # a flag of classes that are written in Python

# Each replay waits for the comparison, and a model may refer to a vocabulary or a whole trainer.
_DEEPEST = 3
"""In objects that are neither modules nor collections, as `self.config.encoder.norm.eps` is."""
_MOST_ITEMS = 4096
"""In one collection, and in all that is more than one object deep."""
_MOST_HOST_ELEMENTS = 1024
"""A graph holds a host tensor's values and not its address, so they are compared too."""

_Parts = Iterable[tuple[object, Any]]


def _slots(kind: type) -> list[str]:
    declared = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (member for base in declared for member in vars(base).values())
    return [member.__name__ for member in members if type(member) is types.MemberDescriptorType]


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self.found: dict[int, Any] = {}
        """All that is watched, by `id`."""
        self.modules: list[tuple[str, nn.Module]] = []
        self.storages: dict[int, str] = {}
        """Those of the watched tensors, with a path to each."""
        self._contents = [Contents(functional, functional.__name__)]
        self._tensors: list[Tensor] = []
        self._each_layout: list[tuple[str, Tensor, bytes]] = []
        self._readings: list[tuple[str, Callable[[], object], object]] = []
        """What no address shows."""

        self._walk(model)
        self._objects = [each.holder for each in self._contents if not each.is_collection]
        self._collections = [each.holder for each in self._contents if each.is_collection]
        self._addresses = native.fingerprint_objects(self._objects, self._collections)
        self._layouts = native.fingerprint_tensors(self._tensors)

    def _walk(self, model: nn.Module) -> None:
        """The nearest first, so that it is the farthest that go unwatched."""
        queue: collections.deque[tuple[Any, str, int]] = collections.deque([(model, "", 0)])
        room = _MOST_ITEMS
        while queue and room > 0:
            value, path, depth = queue.popleft()
            room -= depth > 1
            kind = type(value)
            if id(value) in self.found or values.is_constant(value) or kind in _NOT_FOLLOWED:
                continue
            is_object = not issubclass(kind, (nn.Module, Tensor, tuple, *COLLECTIONS))
            if depth + is_object <= _DEEPEST:
                self.found[id(value)] = value
                parts = [(v, joined(path, k), depth + is_object) for k, v in self._add(value, path)]
                queue.extend(parts) if is_object else queue.extendleft(reversed(parts))

    def _add(self, value: Any, path: str) -> _Parts:
        """Watches the value itself, and returns what it refers to."""
        kind = type(value)
        if issubclass(kind, Tensor):
            self._add_tensor(value, path)
        elif kind.__name__ == "ndarray":
            if value.size <= _MOST_HOST_ELEMENTS:
                self._add_reading(path, value.tobytes)
        elif issubclass(kind, (tuple, *COLLECTIONS)) and len(value) > _MOST_ITEMS:
            self._add_reading(path, value.__len__)
        elif issubclass(kind, tuple):
            return enumerate(value)
        elif issubclass(kind, COLLECTIONS):
            return self._add_contents(value, path).items()
        elif issubclass(kind, nn.Module):
            self.modules.append((path, value))
            own = self._add_contents(value, path).items()
            return [*(item for item in own if item[0] not in _IRRELEVANT), ("__class__", kind)]
        elif issubclass(kind, type):
            return self._add_class(value)
        elif kind is types.MethodType:
            return [("__self__", value.__self__)]
        else:
            return self._add_object(value, path)
        return ()

    def _add_contents(self, holder: Any, path: str) -> dict[Any, Any]:
        self._contents.append(Contents(holder, path))
        return self._contents[-1].items

    def _add_reading(self, path: str, read: Callable[[], object]) -> None:
        self._readings.append((path, read, read()))

    def _add_class(self, kind: type) -> _Parts:
        for base in kind.__mro__:
            if base.__flags__ & _HEAP_TYPE and (base is kind or id(base) not in self.found):
                self.found[id(base)] = base
                own = self._add_contents(base, base.__name__)
                if not str(base.__module__).startswith("torch."):
                    yield from (item for item in own.items() if not item[0].startswith("__"))

    def _add_object(self, value: Any, path: str) -> _Parts:
        for name in _slots(type(value)):
            self._add_reading(joined(path, name), functools.partial(getattr, value, name, None))
            yield name, getattr(value, name, None)
        if type(value) is functools.partial:
            yield from (("func", value.func), ("args", value.args), ("keywords", value.keywords))
        elif type(value).__dictoffset__:
            yield from self._add_contents(value, path).items()

    def _add_tensor(self, tensor: Tensor, path: str) -> None:
        if not values.is_in_memory(tensor):
            return
        if tensor.device.type != values.DEVICE_TYPE:
            if tensor.numel() > _MOST_HOST_ELEMENTS:
                return
            self._add_reading(path, lambda: repr(tensor.tolist()))
        self.storages.setdefault(values.storage_of(tensor), path)
        self._tensors.append(tensor)
        self._each_layout.append((path, tensor, native.fingerprint_tensors([tensor])))

    def change(self) -> str | None:
        """The path of something that is no longer as it was. New values in GPU memory are none."""
        try:
            return next(self._changes(), None)
        except RuntimeError:  # another thread changed a collection while it was being read
            return "(in use by another thread)"

    def _changes(self) -> Iterator[str]:
        addresses = native.fingerprint_objects(self._objects, self._collections)
        if addresses != self._addresses:
            yield from (path for each in self._contents if (path := each.change()) is not None)
            self._addresses = addresses
        if native.fingerprint_tensors(self._tensors) != self._layouts:
            for path, tensor, layout in self._each_layout:
                if native.fingerprint_tensors([tensor]) != layout:
                    yield path
        yield from (path for path, read, value in self._readings if not is_same(value, read()))

    def put_back(self, is_captured: Callable[[Any], bool]) -> None:
        """Undoes what a `forward` left behind when its capture stopped it half way.

        That is its modules' attributes, and whatever holds a tensor that was never computed. Other
        changes are more likely another thread's.
        """
        for contents in self._contents:
            if contents.change() is not None and not isinstance(contents.holder, type):
                is_module = isinstance(contents.holder, nn.Module)
                if is_module or any(map(is_captured, contents.read().values())):
                    contents.put_back()
