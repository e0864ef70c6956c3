"""Counts the calls that have no graph, until one is due to be captured.

Making a call's key would take a twentieth of a small model's time. So most calls that will not be
replayed are recognised by their outline, which tells fewer calls apart but is much quicker.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

MOST_KEYS = 1024
"""And as many outlines."""

_SCALARS = frozenset((bool, int, float, str, type(None)))


def outline_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """None unless all arguments are plain tensors or scalars."""
    outline: list[object] = [*kwargs]
    for value in (*args, *kwargs.values()):
        if (kind := type(value)) is Tensor and not value.is_nested:
            outline += value.shape, value.dtype
        elif kind in _SCALARS and value == value:  # not NaN
            outline.append(value)
        else:
            return None
    return tuple(outline)


@dataclasses.dataclass
class Candidate:
    """The calls of one key. After a refusal, attempts get ever rarer."""

    calls: int = 0
    next_attempt: int = 2
    reason: str = "none like it had come before"
    still_holds: Callable[[], bool] | None = None
    """If it returns False, the next attempt is due at once."""
    refused_in: int = -1
    """The version of the model in which no attempt can succeed."""
    is_taken: bool = False
    """Until then, the next key with its outline can take over its count."""

    def put_off(self, reason: str, still_holds: Callable[[], bool] | None = None) -> None:
        self.next_attempt, self.reason, self.still_holds = 2 * self.calls, reason, still_holds

    def is_due_at(self, call: int) -> bool:
        return call >= self.next_attempt or not (self.still_holds is None or self.still_holds())


class Candidates:
    def __init__(self) -> None:
        self.by_key: collections.OrderedDict[Hashable, Candidate] = collections.OrderedDict()
        self.by_outline: collections.OrderedDict[Hashable, Candidate] = collections.OrderedDict()
        """An outline that stands for a graph, or for several keys, has `_ALWAYS_DUE`."""

    def count_by_outline(self, outline: Hashable) -> Candidate | None:
        """None if the call needs a closer look. It is then not counted."""
        if outline is None:
            return None
        if (candidate := self.by_outline.get(outline)) is None:
            self.by_outline[outline] = _SEEN_ONCE
            if len(self.by_outline) > MOST_KEYS:
                self.by_outline.popitem(last=False)
            return _SEEN_ONCE
        if candidate is _SEEN_ONCE:
            candidate = self.by_outline[outline] = Candidate(calls=1)
        if candidate.is_due_at(candidate.calls + 1):
            return None
        candidate.calls += 1
        return candidate

    def count(self, key: Hashable, outline: Hashable) -> Candidate:
        first = self.by_outline.get(outline, _ALWAYS_DUE)
        candidate = self.by_key.setdefault(key, Candidate() if first.is_taken else first)
        candidate.calls, candidate.is_taken = candidate.calls + 1, True
        if candidate is not first:
            self._look_closely_at(outline)
        self.by_key.move_to_end(key)
        if len(self.by_key) > MOST_KEYS:
            self.by_key.popitem(last=False)
        return candidate

    def remove(self, key: Hashable, outline: Hashable) -> None:
        """For a key that now has a graph."""
        self.by_key.pop(key, None)
        self._look_closely_at(outline)

    def _look_closely_at(self, outline: Hashable) -> None:
        if outline in self.by_outline:
            self.by_outline[outline] = _ALWAYS_DUE


_SEEN_ONCE = Candidate(calls=1, is_taken=True)
"""Shared, since most outlines may never come again."""
_ALWAYS_DUE = Candidate(next_attempt=0, is_taken=True)
