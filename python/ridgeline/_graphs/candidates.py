"""Counts the calls that have no graph, until one is due to be captured.

Making a call's key would take a twentieth of a small model's time. So most calls that will not be
replayed are recognised by their outline, from `eager/fingerprint.cpp`. It leaves out strides and
settings, and is None for a call with containers or other objects.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable

MOST_KEYS = 1024
"""And as many outlines."""
NEW = "none like it had come before"


@dataclasses.dataclass
class Candidate:
    """The calls of one key. After a refusal, attempts get ever rarer."""

    calls: int = 0
    next_attempt: int = 2
    reason: str = NEW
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
        """For one that has come before. None if the call needs a closer look, which counts it."""
        if (candidate := self.by_outline.get(outline)) is None:
            candidate = self.by_outline[outline] = Candidate(calls=1)
            if len(self.by_outline) > MOST_KEYS:
                self.by_outline.popitem(last=False)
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


_ALWAYS_DUE = Candidate(next_attempt=0, is_taken=True)
