"""Connects the native hooks to the interpreter, and leaves other tools as they were."""

import sys
import threading
from types import FrameType
from typing import Any

from ridgeline._profiler.native import native


class Monitoring:
    """For Python 3.12 and later. Code that no profile follows is dismissed at its first event."""

    _FREE_TOOLS = (4, 3)  # the others are meant for debuggers, coverage, cProfile and optimisers

    def __init__(self, monitoring: Any) -> None:
        self._monitoring = monitoring
        self._tool: int | None = None
        events = monitoring.events
        self._callbacks = {
            events.PY_START: native.on_start,
            events.PY_RESUME: native.on_start,
            events.PY_THROW: native.on_throw,
            events.LINE: native.on_line,
            events.PY_RETURN: native.on_return,
            events.PY_YIELD: native.on_return,
            events.PY_UNWIND: native.on_unwind,
        }
        native.set_dismissal(monitoring.DISABLE)

    def install(self) -> None:
        monitoring = self._monitoring
        if self._tool is None:
            free = [tool for tool in self._FREE_TOOLS if monitoring.get_tool(tool) is None]
            if not free:
                owners = " and ".join(map(monitoring.get_tool, self._FREE_TOOLS))
                raise RuntimeError(f"sys.monitoring has no free tool id: {owners} hold them")
            self._tool = free[0]
            monitoring.use_tool_id(self._tool, "ridgeline")
            for event, callback in self._callbacks.items():
                monitoring.register_callback(self._tool, event, callback)
            monitoring.set_events(self._tool, sum(self._callbacks))
        monitoring.restart_events()  # this profile may want what an earlier one dismissed

    def join_thread(self) -> None:
        """The events come from all threads already."""

    def was_displaced(self) -> bool:
        return False

    def remove(self) -> None:
        if self._tool is not None:
            self._monitoring.set_events(self._tool, 0)
            self._monitoring.free_tool_id(self._tool)
            self._tool = None


class _Shared:
    """The hook of a running frame that another tool was tracing. It must see the frame end."""

    def __init__(self, theirs: Any) -> None:
        self.theirs = theirs

    def __call__(self, frame: FrameType, event: str, argument: object) -> "_Shared":
        native.trace(frame, event, argument)
        self.theirs(frame, event, argument)
        return self


def _stack(frame: FrameType | None) -> list[FrameType]:
    """The outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _adopt(frames: list[FrameType]) -> None:
    for frame in frames:
        if frame.f_trace is None:
            frame.f_trace = native.trace
        elif frame.f_trace is not native.trace and not isinstance(frame.f_trace, _Shared):
            frame.f_trace = _Shared(frame.f_trace)


class Tracing:
    """For Python 3.11, where each thread has one hook."""

    def __init__(self) -> None:
        self._previous = threading.local()
        self._for_new_threads: Any = None
        native.set_dismissal(self._leave_thread)

    def install(self) -> None:
        if threading.gettrace() is not native.trace:
            self._for_new_threads = threading.gettrace()
            threading.settrace(native.trace)
        _adopt(_stack(sys._getframe()))
        self.join_thread()
        # Another thread's hook cannot be saved, so they are left alone if there may be one.
        if self._for_new_threads is None and getattr(self._previous, "tool", [None])[0] is None:
            native.wake_threads(self._wake)

    def _wake(self, frame: FrameType, at_a_line: bool) -> None:
        self.join_thread()
        if at_a_line:
            native.trace(frame, "line", None)

    def join_thread(self) -> None:
        if (hook := sys.gettrace()) is not native.trace:
            _adopt(_stack(sys._getframe()))
            self._previous.tool = hook, _stack(sys._getframe()) if hook else []
            sys.settrace(native.trace)

    def was_displaced(self) -> bool:
        return hasattr(self._previous, "tool") and sys.gettrace() is not native.trace

    def remove(self) -> None:
        """Other threads leave at their next event."""
        if threading.gettrace() is native.trace:
            threading.settrace(self._for_new_threads)
        self._leave_thread()

    def _leave_thread(self) -> None:
        hook, known = vars(self._previous).pop("tool", (None, []))
        frames = _stack(sys._getframe())
        for frame in frames:
            if isinstance(frame.f_trace, _Shared):
                frame.f_trace = frame.f_trace.theirs
            elif frame.f_trace is native.trace:
                frame.f_trace = None
        if sys.gettrace() is native.trace:
            sys.settrace(None)
            for frame in frames if hook else []:
                if frame not in known:  # the tool will see it end, so it must see it begin
                    frame.f_trace = hook(frame, "call", None)
            sys.settrace(hook)
        frames.clear()  # this frame is one of them


_monitoring = getattr(sys, "monitoring", None)
hooks = Tracing() if _monitoring is None else Monitoring(_monitoring)
