"""Answers the native tracer's questions, and keeps what the report needs besides the counts."""

import linecache
from types import FrameType

from ridgeline._profiler.native import native
from ridgeline._profiler.pytorch import Watcher
from ridgeline._profiler.records import TIMES, LineStats
from ridgeline._profiler.report import Report
from ridgeline._profiler.scope import Scope, file_of

_CONTEXT = 3
_REAL_WORK = ("gpu_ns", "backward_ns", "backward_gpu_ns")


class Observer:
    def __init__(self, scope: Scope) -> None:
        self.tracer = native.new_tracer()
        self.scope = scope
        self.pytorch = Watcher(self.tracer, Observer.classify)
        self.entered, self.left = self.pytorch.entered, self.pytorch.left
        self.sampled = self.pytorch.sampled
        self.hidden: set[tuple[str, int]] = set()
        """The lines that only stop the profile."""
        self.warnings: list[str] = []
        self._functions: set[tuple[str, str]] = set()
        self._texts: dict[str, list[str]] = {}

    def classify(self, frame: FrameType) -> tuple[str | None, int]:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        watch = self.pytorch.watch_for(module, code.co_qualname)
        if not self.scope.follows(frame, module):
            return None, watch
        file = file_of(code)
        reloaded = (file, code.co_qualname) in self._functions
        if not code.co_name.startswith("<"):
            self._functions.add((file, code.co_qualname))
        if file not in self._texts or reloaded:  # now, since it may be edited before the report
            linecache.checkcache(code.co_filename)
            self._texts[file] = linecache.getlines(code.co_filename, frame.f_globals)
        return file, watch

    def report(self) -> Report:
        rows, gpu_ns_without_line, warnings = native.stats(self.tracer)
        lines = []
        sources: dict[str, dict[int, str]] = {}
        for file, line, function, figures in rows:
            counts = dict(zip(("hits", *TIMES), figures, strict=True))
            if (file, line) in self.hidden and not any(counts[name] for name in _REAL_WORK):
                continue
            text = self._texts[file] if file in self._texts else linecache.getlines(file)
            shown = sources.setdefault(file, {})
            for number in range(max(line - _CONTEXT, 1), min(line + _CONTEXT, len(text)) + 1):
                shown[number] = text[number - 1].rstrip()
            source = shown.get(line, "")
            layers = tuple(sorted(set(self.pytorch.hints.get((file, line), {}).values())))
            lines.append(LineStats(file, line, function, source, **counts, replaceable=layers))
        warnings = dict.fromkeys(warnings + self.warnings + self.pytorch.warnings)
        return Report(lines, gpu_ns_without_line, list(warnings), sources)
