"""Makes a report from the native sums and the observer's notes."""

import collections
import dataclasses
import linecache
from collections.abc import Iterator
from typing import Any, NamedTuple

from ridgeline._profiler import findings, records, tree
from ridgeline._profiler.findings import StepTimes
from ridgeline._profiler.native import Period, native
from ridgeline._profiler.observer import Observer
from ridgeline._profiler.records import (
    CONTEXT,
    PARTS,
    TIMES,
    LayerStats,
    LineStats,
    Phase,
    SteadyStats,
)
from ridgeline._profiler.report import Report

_FIGURES = ("hits", *TIMES, "peak_bytes")
_REAL_WORK = ("gpu_ns", "backward_ns", "backward_gpu_ns")


def _parts(times: StepTimes) -> dict[str, int]:
    if not any(times.gpu_ns):
        parts = {phase.name.lower(): times.idle_ns[phase] for phase in Phase}
    else:
        parts = {phase.name.lower(): times.gpu_ns[phase] for phase in Phase}
        parts["data"] += times.idle_ns[Phase.DATA]
        parts["idle"] = sum(times.idle_ns) - times.idle_ns[Phase.DATA]
    return {name: parts.get(name, 0) for name in PARTS}


class _Sums(NamedTuple):
    stats: SteadyStats
    times: StepTimes
    gpu_ns_without_line: int
    warnings: list[str]


class _Reader:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.sources: dict[str, dict[int, str]] = {}
        self.norms_by_line = collections.defaultdict(list)
        for place, number in native.callers(observer.tracer):
            layer = observer.layers.by_number.get(number)
            if layer is not None and layer.replaceable:
                self.norms_by_line[place].append(layer)

    def read(self, period: Period, steps: int) -> _Sums:
        lines, layers, homeless_ns, by_phase, warnings = native.summary(
            self.observer.tracer, period
        )
        times = StepTimes(*by_phase)
        gpu_ns = sum(times.gpu_ns)
        idle_ns = sum(times.idle_ns) if gpu_ns else 0
        found = list(self._lines(lines)), self._layers(layers)
        stats = SteadyStats(steps, _parts(times), gpu_ns, idle_ns, *found)
        return _Sums(stats, times, homeless_ns, warnings)

    def norms_line(self, stats: SteadyStats) -> records.Place | None:
        costs = {(each.model, each.name): records.cost_ns(each) for each in stats.layers}
        by_line = {
            place: sum(costs.get((norm.model, norm.name), 0) for norm in norms)
            for line in stats.lines
            if (norms := self.norms_by_line.get(place := (line.file, line.line)))
        }
        return max(by_line, key=by_line.__getitem__, default=None)

    def _lines(self, rows: list[Any]) -> Iterator[LineStats]:
        texts = self.observer.texts
        for file, line, function, figures in rows:
            counts = dict(zip(_FIGURES, figures, strict=True))
            if (file, line) in self.observer.hidden and not any(counts[n] for n in _REAL_WORK):
                continue
            text = texts[file] if file in texts else linecache.getlines(file)
            shown = self.sources.setdefault(file, {})
            for number in range(max(line - CONTEXT, 1), min(line + CONTEXT, len(text)) + 1):
                shown[number] = text[number - 1].rstrip()
            norms = {str(norm.replaceable) for norm in self.norms_by_line.get((file, line), ())}
            source = shown.get(line, "")
            yield LineStats(
                file, line, function, source, **counts, replaceable=tuple(sorted(norms))
            )

    def _layers(self, rows: list[Any]) -> list[LayerStats]:
        layers = []
        for number, layer in self.observer.layers.by_number.items():
            calls, *times, _ = rows[number] if number < len(rows) else [0] * len(_FIGURES)
            counts: dict[str, Any] = {
                name: max(ns, 0) for name, ns in zip(TIMES, times, strict=True)
            }
            counts |= {"calls": calls, "replaceable": bool(layer.replaceable)}
            layers.append(LayerStats(layer.model, layer.name, layer.kind, **counts))
        # A model whose parts are called from outside is still their root.
        ran = [each for each in layers if each.calls or records.cost_ns(each) or not each.name]
        return [
            dataclasses.replace(node.layer, time_ns=node.total.self_ns)
            for node in tree.nodes_of(ran)
            if node.layer.calls or records.cost_ns(node.total)
        ]


def _step_warnings(observer: Observer) -> Iterator[str]:
    steps = observer.steps
    if steps.ended == 0 and (steps.skip or steps.limit):
        yield (
            "No step ended, so the figures are for the whole run. A step ends with an optimiser's"
            " step, or when a model returns if there is no optimiser, or at profile.step()"
        )
    elif steps.ended < steps.skip:
        yield f"Only {steps.ended} of {steps.skip} steps to skip ran, so none was skipped"


def summarise(observer: Observer) -> Report:
    reader, steps = _Reader(observer), observer.steps
    whole, times, homeless_ns, warnings = reader.read(Period.ALL, 0)
    steady = whole
    if steps.steady:
        steady, times, _, _ = reader.read(Period.STEADY, steps.steady)
    warnings += [*observer.warnings, *_step_warnings(observer)]
    if whole.gpu_ns and whole.layers and not observer.follows_memory:
        warnings.append("Peak memory is missing: this PyTorch's allocator is unknown")
    count = max(steps.ended - steps.skip, 0)
    found = findings.find(steady, times, observer.clues, reader.norms_line(steady)) if count else []
    return Report(
        whole.lines,
        homeless_ns,
        list(dict.fromkeys(warnings)),
        reader.sources,
        count,
        whole.time_ns,
        whole.layers,
        found,
        steady,
    )
