"""What a report shows, whether as text or as a page."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ridgeline._profiler import findings, tree
from ridgeline._profiler.records import (
    CONTEXT,
    TIMES,
    LayerStats,
    LineStats,
    Measurements,
    Place,
    SteadyStats,
    cost_ns,
)

_MUCH_OUTSIDE = 0.25
_IMPORT = re.compile(r"\s*(import|from)\s+[\w.]")
# A layer's Time and Self would be the same, since each table adds up all its columns alike.
_LAYER_TIMES = {name: text for name, text in TIMES.items() if name != "time_ns"} | {
    "self_ns": "Host"
}

Record = TypeVar("Record", LineStats, LayerStats)


class Cell(NamedTuple):
    text: str
    value: float


class Row(NamedTuple):
    label: str
    figures: list[Cell]
    detail: str = ""
    heat: float = 0
    depth: int = 0
    place: Place | None = None
    hint: str = ""


class Table(NamedTuple):
    key: str
    title: str
    label: str
    """The heading of the labels. `figures` and `detail` are headings too."""
    figures: list[str]
    detail: str
    rows: list[Row]


def milliseconds(ns: float) -> str:
    return f"{ns / 1e6:.3f}" if ns else ""


def duration(ns: float) -> str:
    return f"{ns / 1e9:.2f} s" if ns >= 1e9 else f"{ns / 1e6:.{3 if ns < 1e7 else 1}f} ms"


def short_place(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}" if file else ""


def is_import(line: LineStats) -> bool:
    return _IMPORT.match(line.source) is not None


def whole_run(report: Measurements) -> SteadyStats:
    """Without the parts of a step."""
    gpu_ns = 0 if report.steady is None else report.steady.gpu_ns
    return SteadyStats(0, {"other": report.time_ns}, gpu_ns, 0, report.lines, report.layers)


def heaviest(rows: Sequence[Row], most: int) -> list[Row]:
    """In their order. A layer is as hot as any inside it, so a tree stays one."""
    kept = sorted(range(len(rows)), key=lambda index: -rows[index].heat)[:most]
    return [rows[index] for index in sorted(kept)]


class View:
    """Figures are for a mean step if `stats` has steps, and are totals otherwise."""

    def __init__(self, report: Measurements, stats: SteadyStats | None = None) -> None:
        self.report = report
        self.stats = stats or report.steady or whole_run(report)
        self.unit = "in ms a step" if self.stats.steps else "in ms"
        self._steps = max(self.stats.steps, 1)
        lines = self.stats.lines
        self._times = self._in_use(TIMES, lines)
        self._has_memory = any(line.peak_bytes for line in lines)
        self._hottest_ns = max((cost_ns(each) for each in lines if not is_import(each)), default=0)
        steady = report.steady
        self._norms_share = ""
        if steady is not None and steady.time_ns > 0:
            share = findings.norms_ns(steady) / steady.time_ns
            self._norms_share = f" (all norms: {share:.1%} of the time)"

    def headline(self) -> list[str]:
        """Nothing for a program without steps."""
        report, stats = self.report, self.stats
        if not report.steps or stats.time_ns <= 0:
            return []
        if stats.steps:
            step = duration(stats.time_ns / stats.steps)
            early = report.steps - stats.steps
            warm_up = f", after {early} to warm up" if early else ""
            sentences = [f"A step takes {step}: the mean of {stats.steps}{warm_up}."]
        else:
            sentences = [
                f"One step, with all before and after it, takes {duration(stats.time_ns)}."
            ]
        if stats.gpu_ns:
            sentences.append(f"The GPU is idle for {stats.idle_ns / stats.time_ns:.0%} of that.")
        if peak := max((line.peak_bytes for line in stats.lines), default=0):
            sentences.append(f"GPU memory peaks at {peak / 1e6:,.0f} MB.")
        if stats.steps:
            sentences.append(f"The whole profile covers {duration(report.time_ns)}.")
        return sentences

    def parts(self) -> list[tuple[str, float, float]]:
        """Each one's name, nanoseconds and share."""
        parts, total = self.stats.parts.items(), self.stats.time_ns
        return [(name, ns / self._steps, ns / total) for name, ns in parts if ns > 0 and total > 0]

    def verdict(self) -> str:
        """In place of findings."""
        if any(warning.startswith("GPU time is") for warning in self.report.warnings):
            return "There is no finding, but GPU time is missing."
        if (other := self.stats.parts.get("other", 0) / self.stats.time_ns) >= _MUCH_OUTSIDE:
            return (
                f"There is no finding, but {other:.0%} of the time is outside the model and its"
                " optimiser. The hottest lines show where."
            )
        words = (
            f"The run looks healthy: nothing to mend takes {findings.LEAST_SHARE:.0%} of a step."
        )
        if (most := max(tree.by_kind(self.stats.layers), key=cost_ns, default=None)) is not None:
            share = cost_ns(most) / self.stats.time_ns
            words += f" Of the layers, {most.kind} takes most: {share:.0%}."
        return words

    def notes(self) -> list[str]:
        homeless = milliseconds(self.report.gpu_ns_without_line)
        notes = [f"GPU time without a line: {homeless} ms"] if homeless else []
        return notes + self.report.warnings

    def line_headings(self) -> list[str]:
        share = ["Share"] * (self.stats.time_ns > 0)
        return ["Hits", *share, *self._times.values(), *["Peak MB"] * self._has_memory]

    def line_row(self, line: LineStats) -> Row:
        figures = self._figures(line.hits, line, self._times)
        if self._has_memory:
            figures.append(Cell(f"{line.peak_bytes / 1e6:.0f}", line.peak_bytes))
        heat = 0 if is_import(line) else cost_ns(line) / max(self._hottest_ns, 1)
        norms = ", ".join(line.replaceable)
        hint = f"ridgeline.accelerate replaces {norms}{self._norms_share}" if norms else ""
        place = line.file, line.line
        return Row(short_place(*place), figures, line.source.strip(), heat, 0, place, hint)

    def hottest(self, most: int) -> Table:
        """Imports come last."""
        report = self.report
        ranked = sorted(self.stats.lines, key=lambda line: (is_import(line), -cost_ns(line)))
        rows = list(map(self.line_row, ranked[:most]))
        title = f"Hottest lines, {self.unit}"
        if report.time_ns and not report.steps:
            title += f", of {duration(report.time_ns)} in all"
        return Table("hottest", title, "Line", self.line_headings(), "Source", rows)

    def outside(self, most: int) -> Table:
        """The lines of set-up, warm-up and whatever came after the last step."""
        steady = {(line.file, line.line): line for line in self.stats.lines}
        rest = []
        for line in self.report.lines if self.stats.steps else ():
            other = steady.get((line.file, line.line))
            ns = cost_ns(line) - (0 if other is None else cost_ns(other))
            if ns >= 0.01 * self.report.time_ns:
                place = line.file, line.line
                figures = [Cell(milliseconds(ns), ns)]
                rest.append(Row(short_place(*place), figures, line.source.strip(), place=place))
        rows = sorted(rest, key=lambda row: -row.figures[0].value)[:most]
        return Table("outside", "Outside those steps, in ms", "Line", ["Self"], "Source", rows)

    def layers(self, most: int) -> Table:
        nodes = tree.nodes_of(self.stats.layers)
        headings, rows = self._layer_rows([node.total for node in nodes])
        rows = [
            row._replace(label=node.label, detail=node.layer.kind, depth=node.depth)
            for node, row in zip(nodes, rows, strict=True)
        ]
        title = f"Layers with all inside them, {self.unit}"
        return Table("layers", title, "Layer", headings, "Kind", heaviest(rows, most))

    def kinds(self, most: int) -> Table:
        kinds = sorted(tree.by_kind(self.stats.layers), key=cost_ns, reverse=True)
        headings, rows = self._layer_rows(kinds[:most])
        return Table("kinds", f"Kinds of layer, {self.unit}", "Kind", headings, "", rows)

    def listings(self, lines: Iterable[LineStats], also: Iterable[Place] = ()) -> Iterator[Table]:
        """A table for each file. The lines in `also` are shown without figures."""
        by_file: dict[str, dict[int, LineStats | None]] = {}
        for file, number in also:
            by_file.setdefault(file, {})[number] = None
        for line in lines:
            by_file.setdefault(line.file, {})[line.line] = line
        headings = self.line_headings()
        for file, ran in by_file.items():
            known = self.report.sources.get(file, {})
            near = {n + offset for n in ran for offset in range(-CONTEXT, CONTEXT + 1)}
            blank = [Cell("", 0)] * len(headings)
            rows: list[Row] = []
            for number in sorted(ran.keys() | (near & known.keys())):
                if rows and rows[-1].place != (file, number - 1):
                    rows.append(Row("...", blank))
                found = ran.get(number)
                row = Row("", blank) if found is None else self.line_row(found)
                source = known.get(number, "" if found is None else found.source)
                rows.append(row._replace(label=str(number), detail=source, place=(file, number)))
            yield Table("", f"{file}, {self.unit}", "Line", headings, "Source", rows)

    @staticmethod
    def _in_use(times: dict[str, str], records: Sequence[Record]) -> dict[str, str]:
        return {
            name: heading
            for name, heading in times.items()
            if name in ("time_ns", "self_ns") or any(getattr(each, name) for each in records)
        }

    def _figures(self, count: int, record: Record, times: dict[str, str]) -> list[Cell]:
        mean = count / self._steps
        cells = [Cell(f"{mean:.2f}".rstrip("0").rstrip("."), mean)]
        if self.stats.time_ns > 0:
            share = cost_ns(record) / self.stats.time_ns
            cells.append(Cell(f"{share:.1%}", round(share, 6)))
        values = (getattr(record, name) / self._steps for name in times)
        return cells + [Cell(milliseconds(ns), round(ns)) for ns in values]

    def _layer_rows(self, layers: list[LayerStats]) -> tuple[list[str], list[Row]]:
        times = self._in_use(_LAYER_TIMES, layers)
        most_ns = max([1, *map(cost_ns, layers)])
        rows = [
            Row(each.kind, self._figures(each.calls, each, times), heat=cost_ns(each) / most_ns)
            for each in layers
        ]
        return ["Calls", *["Share"] * (self.stats.time_ns > 0), *times.values()], rows
