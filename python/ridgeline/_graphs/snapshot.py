"""A model as it was when its graphs were captured, to notice when they no longer describe it."""

import collections
import contextlib
import itertools
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ridgeline._graphs import values
from ridgeline._torch import internals, native

_IRRELEVANT = set(vars(nn.Module())) - {
    internals.PARAMETERS,
    internals.BUFFERS,
    internals.CHILDREN,
    internals.FORWARD_HOOKS,
    internals.FORWARD_PRE_HOOKS,
}
_COLLECTIONS = (dict, list, set, collections.deque)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)

_MOST_ITEMS = 4096
"""Of a longer collection, such as a vocabulary, only the length is watched."""
_MOST_HOST_ELEMENTS = 64
"""A graph holds a host tensor's values and not its address, so each replay must compare them."""


def _is_our_note(key: object) -> bool:
    """Any call may update these attributes."""
    return type(key) is str and key.startswith("_ridgeline_")


def _is_same(old: Any, new: Any) -> bool:
    """A `forward` may store an equal number or shape anew at each call."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, types.MethodType):
        return old == new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return values.is_constant(old) and values.constant_key(old) == values.constant_key(new)


def _joined(path: str, key: object) -> str:
    if key in (internals.PARAMETERS, internals.BUFFERS, internals.CHILDREN):
        return path
    return f"{path}.{key}".lstrip(".")


class _Contents:
    """A shallow copy of a collection, or of an object's attributes."""

    def __init__(self, holder: Any, path: str) -> None:
        self.holder, self.path, self.kind = holder, path, type(holder)
        self.items = self._read()

    def _live(self) -> Any:
        return self.holder if isinstance(self.holder, _COLLECTIONS) else vars(self.holder)

    def _read(self) -> dict[Any, Any]:
        live = self._live()
        items = list(live.items() if hasattr(live, "items") else enumerate(live))
        return {key: item for key, item in items if not _is_our_note(key)}

    def change(self) -> str | None:
        """The path of something that differs."""
        if type(self.holder) is not self.kind:
            return self.path
        now = self._read()
        for old, new in itertools.zip_longest(self.items.items(), now.items()):
            if not _is_same(old, new):
                is_named = hasattr(self._live(), "items")
                return _joined(self.path, (new or old)[0]) if is_named else self.path
        self.items = now
        return None

    def put_back(self) -> None:
        live = self._live()
        if isinstance(live, dict):
            live.update(self.items)  # first, so that other threads never find it empty
            for key in self._read().keys() - self.items.keys():
                del live[key]
        else:
            live.clear()
            (live.update if isinstance(live, set) else live.extend)(self.items.values())


class Snapshot:
    """It follows modules, their classes, collections, and one level of other objects."""

    def __init__(self, model: nn.Module) -> None:
        self.found: dict[int, Any] = {}
        """By `id`."""
        self.storages: dict[int, str] = {}
        """Those of the watched tensors, with a path to each."""
        self._contents: list[_Contents] = []
        self._long: list[tuple[str, Any, int]] = []
        self._on_host: list[tuple[str, Any, str]] = []
        self._tensors: list[Tensor] = []
        self._tensor_paths: list[str] = []

        self._visit(model, "", follows_objects=True)
        kinds = {type(each.holder) for each in self._contents if isinstance(each.holder, nn.Module)}
        classes = {base for kind in kinds for base in kind.__mro__[:-1]}
        self._contents += [_Contents(each, each.__name__) for each in classes]
        self._contents.append(_Contents(functional, functional.__name__))
        holders = [each.holder for each in self._contents]
        self._objects = [each for each in holders if not isinstance(each, _COLLECTIONS)]
        self._collections = [each for each in holders if isinstance(each, _COLLECTIONS)]
        self._addresses = native.fingerprint_objects(self._objects, self._collections)
        self._layouts = native.fingerprint_tensors(self._tensors)
        self._each_layout = [native.fingerprint_tensors([tensor]) for tensor in self._tensors]

    def _visit(self, value: Any, path: str, follows_objects: bool) -> None:
        if id(value) in self.found or values.is_constant(value) or isinstance(value, _CODE):
            return
        is_collection = isinstance(value, (tuple, *_COLLECTIONS))
        if not (is_collection or follows_objects or isinstance(value, Tensor)):
            return
        self.found[id(value)] = value
        if isinstance(value, Tensor):
            self._add_tensor(value, path)
        elif type(value).__name__ == "ndarray":
            if value.size <= _MOST_HOST_ELEMENTS and not value.dtype.hasobject:
                self._on_host.append((path, value, repr(value.tolist())))
        elif is_collection and len(value) > _MOST_ITEMS:
            self._long.append((path, value, len(value)))
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                self._visit(item, _joined(path, index), follows_objects)
        elif is_collection or type(getattr(value, "__dict__", None)) is dict:
            self._contents.append(contents := _Contents(value, path))
            is_module = isinstance(value, nn.Module)
            for key, item in contents.items.items():
                if not (is_module and key in _IRRELEVANT):
                    deeper = follows_objects and (is_module or is_collection)
                    self._visit(item, _joined(path, key), deeper)

    def _add_tensor(self, tensor: Tensor, path: str) -> None:
        if not values.is_in_memory(tensor):
            return
        if tensor.device.type != values.DEVICE_TYPE:
            if tensor.numel() > _MOST_HOST_ELEMENTS:
                return
            self._on_host.append((path, tensor, repr(tensor.tolist())))
        self.storages.setdefault(values.storage_of(tensor), path)
        self._tensors.append(tensor)
        self._tensor_paths.append(path)

    def change(self) -> str | None:
        """The path of something that is no longer as it was. New values in GPU memory are none."""
        return next(self._changes(), None)

    def _changes(self) -> Iterator[str]:
        addresses = native.fingerprint_objects(self._objects, self._collections)
        if addresses != self._addresses:
            yield from (path for each in self._contents if (path := each.change()) is not None)
            self._addresses = addresses
        if native.fingerprint_tensors(self._tensors) != self._layouts:
            for tensor, path, layout in zip(
                self._tensors, self._tensor_paths, self._each_layout, strict=True
            ):
                if native.fingerprint_tensors([tensor]) != layout:
                    yield path
        yield from (path for path, items, length in self._long if len(items) != length)
        yield from (path for path, array, text in self._on_host if repr(array.tolist()) != text)

    def put_back(self) -> None:
        """Undoes what a capture has stored in the model: its tensors were never computed."""
        for contents in self._contents:
            if contents.change() is not None and not isinstance(contents.holder, _CODE):
                with contextlib.suppress(TypeError):  # a dict that refuses edits
                    contents.put_back()
