"""Keeps other threads' ordinary calls apart from a capture.

During one, their `synchronize` would raise, and in PyTorch 2.11 so would their random numbers.
Every wait is bounded, since the other thread may be waiting for this one inside a `forward`.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

_CAPTURE_SECONDS, _CALL_SECONDS, _PAUSE_SECONDS = 2, 0.25, 1e-3

_calling: list[int] = []
_capturing: list[int] = []


def _while_others(threads: list[int], seconds: float) -> Iterator[None]:
    end = time.monotonic() + seconds
    while set(threads) - {get_ident()} and time.monotonic() < end:
        yield


def _stand_back(thread: int) -> None:
    for _ in _while_others(_capturing, _CAPTURE_SECONDS):
        _calling.remove(thread)
        try:
            time.sleep(_PAUSE_SECONDS)
        finally:
            _calling.append(thread)


def call(run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    # Each side signs in before it looks for the other, so they cannot both go ahead.
    _calling.append(thread := get_ident())
    try:
        if _capturing:
            _stand_back(thread)
        return run(model, args, kwargs)
    finally:
        _calling.remove(thread)


@contextlib.contextmanager
def closed() -> Iterator[None]:
    _capturing.append(thread := get_ident())
    try:
        for _ in _while_others(_calling, _CALL_SECONDS):
            time.sleep(_PAUSE_SECONDS)
        yield
    finally:
        _capturing.remove(thread)
