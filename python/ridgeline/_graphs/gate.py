"""Keeps other threads' ordinary calls apart from a capture.

During one, their `synchronize` would raise, and in PyTorch 2.11 so would their random numbers.
Every wait is bounded, since the other thread may be waiting for this one inside a `forward`.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

_CAPTURE_SECONDS, _CALL_SECONDS = 2, 0.25

_calling: list[int] = []
_capturing: list[int] = []


def _wait_for_others(threads: list[int], seconds: float) -> None:
    end = time.monotonic() + seconds
    while set(threads) - {get_ident()} and time.monotonic() < end:
        time.sleep(1e-3)


def call(run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    if _capturing:
        _wait_for_others(_capturing, _CAPTURE_SECONDS)
    _calling.append(thread := get_ident())
    try:
        return run(model, args, kwargs)
    finally:
        _calling.remove(thread)


@contextlib.contextmanager
def closed() -> Iterator[None]:
    _capturing.append(thread := get_ident())
    try:
        _wait_for_others(_calling, _CALL_SECONDS)
        yield
    finally:
        _capturing.remove(thread)
