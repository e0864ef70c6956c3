"""A shallow copy of a collection or of an object's attributes, to compare with later."""

import collections
import itertools
import types
from typing import Any

from ridgeline._graphs import values
from ridgeline._torch import internals

COLLECTIONS = (dict, list, set, collections.deque)


def is_same(old: Any, new: Any) -> bool:
    """A `forward` may store an equal number or shape anew at each call."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is types.MethodType:
        return old == new
    if issubclass(type(old), tuple):
        return len(old) == len(new) and all(map(is_same, old, new))
    return values.is_constant(old) and values.constant_key(old) == values.constant_key(new)


def joined(path: str, key: object) -> str:
    if key in (internals.PARAMETERS, internals.BUFFERS, internals.CHILDREN):
        return path
    return f"{path}.{key}".lstrip(".")


def _is_our_note(key: object) -> bool:
    """Any call may update these attributes."""
    return type(key) is str and key.startswith("_ridgeline_")


class Contents:
    def __init__(self, holder: Any, path: str) -> None:
        self.holder, self.path, self._kind = holder, path, type(holder)
        self.is_collection = issubclass(self._kind, COLLECTIONS)
        self.items = self.read()

    def _live(self) -> Any:
        return self.holder if self.is_collection else vars(self.holder)

    def read(self) -> dict[Any, Any]:
        live = self._live()
        items = list(live.items() if hasattr(live, "items") else enumerate(live))
        return {key: item for key, item in items if not _is_our_note(key)}

    def change(self) -> str | None:
        """The path of something that differs."""
        if type(self.holder) is not self._kind:
            return self.path
        now = self.read()
        for old, new in itertools.zip_longest(self.items.items(), now.items()):
            if not is_same(old, new):
                is_named = hasattr(self._live(), "items")
                return joined(self.path, (new or old)[0]) if is_named else self.path
        self.items = now
        return None

    def put_back(self) -> None:
        live = self._live()
        if isinstance(live, dict):
            live.update(self.items)  # first, so that other threads never find it empty
            for key in self.read().keys() - self.items.keys():
                del live[key]
        else:
            live.clear()
            (live.update if isinstance(live, set) else live.extend)(self.items.values())
