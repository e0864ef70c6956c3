"""Keeps other threads' ordinary calls apart from a capture.

During one, their `synchronize` would raise, and in PyTorch 2.11 so would their random numbers.
Every wait is bounded, since the other thread may be waiting for this one inside a `forward`.
"""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

_CAPTURE_SECONDS, _CALL_SECONDS = 2, 0.25

capturing: list[int] = []
"""The threads that do. While there are any, an ordinary call must begin with `wait`."""


def _pause() -> None:
    time.sleep(1e-3)


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    end = time.monotonic() + seconds
    while condition() and time.monotonic() < end:
        _pause()


def wait() -> None:
    _wait_while(lambda: bool(set(capturing) - {threading.get_ident()}), _CAPTURE_SECONDS)


def acquire(lock: Any) -> bool:
    """For a lock that a capture may hold."""
    return lock.acquire(timeout=_CAPTURE_SECONDS)


def _others_run(function: Callable[..., Any]) -> bool:
    """Their stacks tell, so that ordinary calls need not keep a list."""
    waiting = (_pause.__code__, acquire.__code__)
    return any(
        frame.f_code is function.__code__
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident() and top.f_code not in waiting
        for frame, _ in traceback.walk_stack(top)
    )


@contextlib.contextmanager
def closed(entry: Callable[..., Any]) -> Iterator[None]:
    """`entry` is the function that all calls pass through."""
    capturing.append(thread := threading.get_ident())
    try:
        _wait_while(lambda: _others_run(entry), _CALL_SECONDS)
        yield
    finally:
        capturing.remove(thread)
