"""Keeps other threads' ordinary calls apart from a capture.

During one, their `synchronize` would raise, and in PyTorch 2.11 so would their random numbers.
Every wait is bounded, since the other thread may be waiting for this one inside a `forward`.
"""

import contextlib
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any

_CAPTURE_SECONDS, _CALL_SECONDS = 2, 0.25

_capturing: list[int] = []


def _pause() -> None:
    time.sleep(1e-3)


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    end = time.monotonic() + seconds
    while condition() and time.monotonic() < end:
        _pause()


def _others_capture() -> bool:
    return bool(set(_capturing) - {get_ident()})


def _others_call() -> bool:
    """Their stacks tell, so that ordinary calls need not keep a list."""
    return any(
        frame.f_code is call.__code__
        for thread, top in sys._current_frames().items()
        if thread != get_ident() and top.f_code is not _pause.__code__
        for frame, _ in traceback.walk_stack(top)
    )


def call(run: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    if _capturing:
        _wait_while(_others_capture, _CAPTURE_SECONDS)
    return run(model, args, kwargs)


@contextlib.contextmanager
def closed() -> Iterator[None]:
    _capturing.append(thread := get_ident())
    try:
        _wait_while(_others_call, _CALL_SECONDS)
        yield
    finally:
        _capturing.remove(thread)
