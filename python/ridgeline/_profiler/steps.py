"""Decides when a step ends, and which steps count."""

import enum
import numbers
import time
from collections.abc import Hashable

from ridgeline._profiler.native import Period, native

# Compiling and tuning can make several early steps slow.
_MOST_WARM_UP_STEPS, _WARM_UP_RATIO = 5, 3


class Source(enum.IntEnum):
    """What ends steps. Each overrules those before it."""

    MODEL = 0
    OPTIMISER = 1
    USER = 2


def _checked(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


class Steps:
    def __init__(self, tracer: object, skip: int, limit: int | None) -> None:
        self.skip = _checked("skip", skip, 0)
        self.limit = None if limit is None else _checked("steps", limit, 1)
        self.source = Source.MODEL
        self.ended = 0
        self.steady = 0
        """How many of the last ones came after the warm-up."""
        self._tracer = tracer
        self._leader: Hashable = None
        self._followers: set[Hashable] = set()
        self._steady_since = self._last_end = 0.0

    @property
    def is_over(self) -> bool:
        return self.limit is not None and self.ended >= self.skip + self.limit

    def expect(self, source: Source) -> None:
        """What a lesser source took for steps was set-up, or a part of the first real one."""
        if source > self.source:
            self.source, self.ended, self._leader = source, 0, None
            self._forget_steady()

    def end(self, source: Source, who: Hashable = None) -> None:
        self.expect(source)
        if source < self.source or self.is_over or not self._leads(who):
            return
        now = time.perf_counter()
        if self._were_warming_up(now):
            self._forget_steady()
        native.end_step(self._tracer)
        self.ended, self.steady, self._last_end = self.ended + 1, self.steady + 1, now
        if self.ended <= max(self.skip, 1):  # the first has all the set-up in it
            self._forget_steady()
        if self.ended == self.skip:
            native.restart(self._tracer, Period.ALL)

    def _were_warming_up(self, now: float) -> bool:
        """Whether the steps so far were much slower than the one that ends now."""
        if self.skip > 0 or self.steady == 0 or self.ended > _MOST_WARM_UP_STEPS:
            return False
        mean = (self._last_end - self._steady_since) / self.steady
        return mean > _WARM_UP_RATIO * (now - self._last_end)

    def _leads(self, who: Hashable) -> bool:
        """The first model or optimiser counts, until another ends twice without it."""
        if self._leader not in (None, who) and who not in self._followers:
            self._followers.add(who)
            return False
        self._leader = who
        self._followers.clear()
        return True

    def _forget_steady(self) -> None:
        native.restart(self._tracer, Period.STEADY)
        self.steady, self._steady_since = 0, self._last_end
