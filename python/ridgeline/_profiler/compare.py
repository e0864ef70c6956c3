"""Two profiles side by side: by step, layer and line."""

import collections
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from ridgeline._profiler import page, text, tree
from ridgeline._profiler.records import (
    PARTS,
    LayerStats,
    LineStats,
    Measurements,
    gpu_ns,
    host_ns,
)
from ridgeline._profiler.view import (
    Cell,
    Record,
    Row,
    Table,
    View,
    duration,
    is_import,
    milliseconds,
    short_place,
    whole_run,
)

_ROWS_IN_TEXT, _ROWS_IN_A_PAGE = 12, 500
# `torch.compile` and DistributedDataParallel put these before every name.
_WRAPPERS = ("_orig_mod", "module")

Pair = tuple[Record | None, Record | None]


def _paired(
    before: Sequence[Record],
    after: Sequence[Record],
    keys: Iterable[Callable[[Record], Hashable]],
) -> Iterator[Pair[Record]]:
    """By the first key on which two agree. Those with the same key pair in their order."""
    for key in keys:
        waiting = collections.defaultdict[Hashable, collections.deque[Record]](collections.deque)
        for old in before:
            waiting[key(old)].append(old)
        unpaired = []
        for new in after:
            if candidates := waiting[key(new)]:
                yield candidates.popleft(), new
            else:
                unpaired.append(new)
        left = {id(old) for candidates in waiting.values() for old in candidates}
        before, after = [old for old in before if id(old) in left], unpaired
    yield from ((old, None) for old in before)
    yield from ((None, new) for new in after)


def _paired_lines(before: list[LineStats], after: list[LineStats]) -> Iterator[Pair[LineStats]]:
    """By their text and never by their numbers, so they may move, also to another file."""
    # Lines with the same text are told apart by the ones that ran next to them.
    above, below = {}, {}
    for lines in (before, after):
        for first, second in itertools.pairwise(lines):
            below[id(first)], above[id(second)] = second.source.strip(), first.source.strip()

    def words(line: LineStats) -> Hashable:
        return line.source.strip() or (os.path.basename(line.file), line.line)

    def in_function(line: LineStats) -> Hashable:
        return line.function, words(line)

    def in_file(line: LineStats) -> Hashable:
        return os.path.basename(line.file), in_function(line)

    keys: list[Callable[[LineStats], Hashable]] = [
        lambda line: (in_file(line), above.get(id(line)), below.get(id(line))),
        lambda line: (in_function(line), above.get(id(line))),
        lambda line: (in_function(line), below.get(id(line))),
        in_file,
        in_function,
        words,
    ]
    return _paired(before, after, keys)


def _unwrapped(layer: LayerStats) -> Hashable:
    return tuple(part for part in layer.name.split(".") if part and part not in _WRAPPERS)


def _changed(before: float, after: float) -> list[Cell]:
    change = f"{(after - before) / 1e6:+.3f}" if before or after else ""
    sides = (Cell(milliseconds(ns), round(ns)) for ns in (before, after))
    return [*sides, Cell(change, round(after - before))]


def _became(old: Record | None, new: Record | None, name: Callable[[Record], str]) -> str:
    names = " -> ".join(dict.fromkeys(name(each) for each in (old, new) if each))
    return f"{names} (new)" if old is None else f"{names} (gone)" if new is None else names


class Comparison:
    def __init__(self, before: Measurements, after: Measurements) -> None:
        reports = before, after
        self.by_step = all(each.steady is not None and each.steady.steps > 0 for each in reports)
        self.views = [View(each, None if self.by_step else whole_run(each)) for each in reports]
        self._steps = [max(view.stats.steps, 1) for view in self.views]
        self._unit = self.views[0].unit

    def times_ns(self) -> list[float]:
        # The first release kept no total.
        totals = (v.stats.time_ns or sum(s.self_ns for s in v.stats.lines) for v in self.views)
        return [total / steps for total, steps in zip(totals, self._steps, strict=True)]

    def headline(self) -> str:
        before, after = self.times_ns()
        what = "A step" if self.by_step else "The whole run"
        words = f"{what} took {duration(before)} and now takes {duration(after)}"
        if min(before, after) <= 0:
            return f"{words}."
        ratio, speed = (before / after, "fast") if after <= before else (after / before, "slow")
        return f"{words}: {ratio:.2f}x as {speed}."

    def notes(self) -> list[str]:
        notes = [] if self.by_step else ["These are totals, since a profile has no mean step."]
        for name, view in zip(("Before", "After"), self.views, strict=True):
            notes += [f"{name}: {warning}" for warning in view.report.warnings]
        return notes

    def tables(self, most: int) -> list[Table]:
        before, after = (view.stats for view in self.views)
        tables = [self._parts(), self._findings()]
        if all(view.report.steady is not None for view in self.views):
            kinds = _paired(
                tree.by_kind(before.layers), tree.by_kind(after.layers), [lambda x: x.kind]
            )
            tables += [
                self._changes("kinds", "Kinds of layer", "Kind", "", kinds, self._kind_row, most),
                self._layers(before.layers, after.layers, most),
            ]
        lines = _paired_lines(*([s for s in x.lines if not is_import(s)] for x in (before, after)))
        return [*tables, self._changes("lines", "Lines", "Line", "Source", lines, self._line, most)]

    def _parts(self) -> Table:
        before, after = ({name: ns for name, ns, _ in view.parts()} for view in self.views)
        names = [name for name in PARTS if self.by_step and (name in before or name in after)]
        rows = [Row(name, _changed(before.get(name, 0), after.get(name, 0))) for name in names]
        title = f"Parts of a step, {self._unit}"
        return Table("parts", title, "Part", ["Before", "After", "Change"], "", rows)

    def _findings(self) -> Table:
        sides = [{each.kind: each for each in view.report.findings} for view in self.views]
        rows = []
        for kind, finding in (sides[0] | sides[1]).items():
            shares = (side[kind].share if kind in side else 0 for side in sides)
            cells = [Cell(f"{share:.0%}" if share else "-", share) for share in shares]
            rows.append(Row(kind, cells, finding.text.partition(". ")[0]))
        title = "Findings, as shares of a step"
        return Table("troubles", title, "Kind", ["Before", "After"], "Finding", rows)

    def _layers(self, before: list[LayerStats], after: list[LayerStats], most: int) -> Table:
        old, new = ([node.total for node in tree.nodes_of(side)] for side in (before, after))
        keys: list[Callable[[LayerStats], Hashable]] = [
            lambda layer: (layer.model, layer.name),
            lambda layer: (layer.kind, _unwrapped(layer)),
            _unwrapped,
        ]
        pairs = _paired(old, new, keys)
        title = "Layers with all inside them"
        return self._changes("layers", title, "Layer", "Kind", pairs, self._layer_row, most)

    @staticmethod
    def _kind_row(old: LayerStats | None, new: LayerStats | None) -> tuple[str, str]:
        return _became(old, new, lambda layer: layer.kind), ""

    @staticmethod
    def _layer_row(old: LayerStats | None, new: LayerStats | None) -> tuple[str, str]:
        name = _became(old, new, lambda layer: f"{layer.model}.{layer.name}".rstrip("."))
        kinds = dict.fromkeys(layer.kind for layer in (old, new) if layer)
        return name, " -> ".join(kinds)

    @staticmethod
    def _line(old: LineStats | None, new: LineStats | None) -> tuple[str, str]:
        place = _became(old, new, lambda line: short_place(line.file, line.line))
        return place, next(line.source.strip() for line in (new, old) if line)

    def _changes(
        self,
        key: str,
        title: str,
        label: str,
        detail: str,
        pairs: Iterable[Pair[Record]],
        describe: Callable[[Record | None, Record | None], tuple[str, str]],
        most: int,
    ) -> Table:
        """The largest first."""
        pairs = list(pairs)
        on_gpu = any(each and gpu_ns(each) for pair in pairs for each in pair)
        rows = []
        for pair in pairs:
            cells = []
            for figure in (host_ns, gpu_ns)[: 1 + on_gpu]:
                sides = zip(pair, self._steps, strict=True)
                cells += _changed(*(figure(each) / steps if each else 0 for each, steps in sides))
            name, words = describe(*pair)
            rows.append(Row(name, cells, words, max(abs(cell.value) for cell in cells[2::3])))
        rows = sorted(rows, key=lambda row: -row.heat)[:most]
        rows = [row._replace(heat=row.heat / max(rows[0].heat, 1)) for row in rows]
        headings = ["Before", "After", "Change"]
        if on_gpu:
            headings = [f"{side} {word.lower()}" for side in ("Host", "GPU") for word in headings]
        return Table(key, f"{title} that changed most, {self._unit}", label, headings, detail, rows)


def as_text(comparison: Comparison) -> str:
    opening = "\n".join([comparison.headline(), *map(text.printable, comparison.notes())])
    return text.paragraphs([opening, *map(text.table, comparison.tables(_ROWS_IN_TEXT))])


def as_page(comparison: Comparison) -> str:
    times = comparison.times_ns()
    sides = zip(("Before", "After"), comparison.views, times, strict=True)
    bars = [
        f"<h2>{name}</h2>{page.bar(view.parts(), ns / max(*times, 1))}"
        for name, view, ns in sides
        if comparison.by_step
    ]
    notes = map(page.note, comparison.notes())
    tables = (page.table(table, {}) for table in comparison.tables(_ROWS_IN_A_PAGE))
    return page.document("comparison", [f"<p>{comparison.headline()}</p>", *notes, *bars, *tables])
