"""Answers the native tracer's questions, and keeps what the report needs besides the counts."""

import dis
import inspect
import linecache
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from ridgeline._profiler import loops, pytorch
from ridgeline._profiler.findings import Clues
from ridgeline._profiler.layers import Layers
from ridgeline._profiler.native import native
from ridgeline._profiler.records import Place
from ridgeline._profiler.scope import Scope, file_of, is_compiled
from ridgeline._profiler.steps import Source, Steps

_TOO_DEEP = "Some backward time is on the wrong lines: a graph was too deep to follow"


def _has_returned(frame: FrameType) -> bool:
    """As against raised."""
    return "RETURN" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


class Observer:
    def __init__(
        self, scope: Scope, skip: int, steps: int | None, after_last_step: Callable[[], None]
    ) -> None:
        self.tracer = native.new_tracer()
        self.scope = scope
        self.steps = Steps(self.tracer, skip, steps)
        self.layers = Layers()
        self.clues = Clues()
        self.hidden: set[Place] = set()
        """The lines that only stop the profile."""
        self.texts: dict[str, list[str]] = {}
        self.warnings: list[str] = []
        self.follows_memory: bool | None = None
        """None until PyTorch is imported."""
        self._after_last_step = after_last_step
        self._functions: set[tuple[str, str]] = set()
        self._closures: set[CodeType | None] = set()
        self._model_lines: set[tuple[str, int]] = set()
        self._passes: dict[FrameType, object] = {}
        self._updates: dict[int, tuple[FrameType, int]] = {}
        """By thread, the outermost running `step` and the address of its optimiser."""

    def look_for_pytorch(self) -> None:
        if self.follows_memory is not None or pytorch.AUTOGRAD not in sys.modules:
            return
        self.follows_memory = pytorch.follow_memory()
        pytorch.hide_from_dynamo(filter(inspect.isfunction, vars(Observer).values()))
        if not native.count_nodes():
            self.warnings.append("Backward time is on the calling line: this PyTorch is unknown")

    def stop(self) -> None:
        for frame in list(self._passes):
            self.backward_ended(frame)
        self._updates.clear()

    # The native tracer calls the rest.

    def classify(self, frame: FrameType) -> tuple[str | None, pytorch.Watch]:
        """Once for each code object. It gives a file if the lines are to be followed."""
        self.look_for_pytorch()
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        watch = pytorch.watch_for(frame, module)
        if self._closures and code in self._closures:
            watch = pytorch.CLOSURE
        if not self.scope.follows(frame, module):
            return None, watch
        file = file_of(code)
        reloaded = (file, code.co_qualname) in self._functions
        if not code.co_name.startswith("<"):
            self._functions.add((file, code.co_qualname))
        if file not in self.texts or reloaded:  # now, since it may be edited before the report
            linecache.checkcache(code.co_filename)
            self.texts[file] = linecache.getlines(code.co_filename, frame.f_globals)
        return file, watch

    def identify(self, frame: FrameType, module_and_outer: tuple[Any, int]) -> tuple[int, bool]:
        return self.layers.identify(*module_and_outer, frame)

    def model_changed(self, frame: FrameType) -> None:
        native.forget_modules(self.tracer)

    def layer_returned(self, frame: FrameType, number: int) -> None:
        """For an outermost one."""
        if self.layers.has_lazy:
            self.layers.has_lazy = False
            self.model_changed(frame)
        if not self.layers.by_number[number].is_model or not _has_returned(frame):
            return
        self._mark_data_lines(frame)
        steps = self.steps
        # An optimiser from before the profile shows itself at its first step, and the count starts
        # again. Only with bounds could that be too late, so only then is it searched for.
        has_bounds = steps.skip > 0 or steps.limit is not None
        if has_bounds and (steps.source, steps.ended) == (Source.MODEL, 0):
            steps.expect(Source.OPTIMISER if pytorch.has_optimiser() else Source.MODEL)
        self._end_step(Source.MODEL, number)

    def batch_wanted(self, frame: FrameType) -> None:
        self.clues.workers = pytorch.loader_workers(frame.f_locals["self"])
        self.clues.data_lines.add(native.current_line(self.tracer))

    def backward_began(self, frame: FrameType) -> None:
        if pytorch.is_compiling():
            return
        nodes = pytorch.last_nodes(frame.f_locals[frame.f_code.co_varnames[0]])
        self._passes[frame], complete = native.begin_backward(
            self.tracer, nodes, pytorch.spare_tensor()
        )
        if not complete and _TOO_DEEP not in self.warnings:
            self.warnings.append(_TOO_DEEP)

    def backward_ended(self, frame: FrameType) -> None:
        if (run := self._passes.pop(frame, None)) is not None:
            native.end_backward(run)

    def optimiser_built(self, frame: FrameType) -> None:
        self.steps.expect(Source.OPTIMISER)

    def update_began(self, frame: FrameType) -> None:
        optimiser, closure = pytorch.update_arguments(frame.f_locals)
        self._updates.setdefault(threading.get_ident(), (frame, id(optimiser)))
        if closure is not None:
            self._closures.add(pytorch.code_of(closure))
        if pytorch.could_be_fused(optimiser) and not is_compiled(frame.f_code):
            self.clues.unfused[native.current_line(self.tracer)] = type(optimiser).__name__

    def update_ended(self, frame: FrameType) -> None:
        outermost, optimiser = self._updates.get(threading.get_ident(), (None, 0))
        if outermost is frame:
            del self._updates[threading.get_ident()]
            if _has_returned(frame):
                self._end_step(Source.OPTIMISER, optimiser)

    def _end_step(self, source: Source, who: int) -> None:
        self.steps.end(source, who)
        if self.steps.is_over:
            self._after_last_step()

    def _mark_data_lines(self, frame: FrameType | None) -> None:
        while frame is not None:
            code, line = frame.f_code, frame.f_lineno
            if (code.co_filename, line) not in self._model_lines:
                self._model_lines.add((code.co_filename, line))
                file = file_of(code)
                for number in loops.data_lines("".join(self.texts.get(file, ())), line):
                    native.mark_data_line(self.tracer, file, number, code.co_qualname)
                    self.clues.data_lines.add((file, number))
            frame = frame.f_back
