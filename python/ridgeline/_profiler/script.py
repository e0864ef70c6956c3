"""The interface of `torch.jit._ScriptProfile`, for Python lines as well as TorchScript's."""

import dataclasses
import itertools
import linecache
import sys
import textwrap
from typing import Any

import torch

from ridgeline._profiler import text
from ridgeline._profiler.profile import LineProfile


@dataclasses.dataclass(frozen=True)
class _Line:
    _count: int
    _duration_ns: int

    def count(self) -> int:
        return self._count

    def duration_ns(self) -> int:
        return self._duration_ns


@dataclasses.dataclass(frozen=True)
class _Source:
    _first_line: int
    _text: str
    _lines: dict[int, _Line]

    def source(self) -> "_Source":
        return self

    def starting_lineno(self) -> int:
        return self._first_line

    def text(self) -> str:
        return self._text

    def line_map(self) -> dict[int, _Line]:
        return self._lines


def _table(source: Any) -> str:
    rows = [["Line #", "Hits", "Time (ns)", "Line Contents"]]
    lines, contents = source.line_map(), textwrap.dedent(source.source().text())
    for number, content in enumerate(
        contents.removesuffix("\n").split("\n"), source.source().starting_lineno()
    ):
        line = lines.get(number)
        figures = ["", ""] if line is None else [str(line.count()), str(line.duration_ns())]
        rows.append([str(number), *figures, content])
    heading, _, body = text.columns(rows, 1).partition("\n")
    return "\n".join([heading, "=" * len(heading), body])


class ScriptProfile:
    """Hits and host time per line, a table per function."""

    def __init__(self) -> None:
        self._python = LineProfile()
        # TorchScript fires no line events.
        scripted = getattr(torch.jit, "_ScriptProfile", None)
        self._scripted = [] if scripted is None else [scripted().profile]

    def enable(self) -> None:
        for profile in (*self._scripted, self._python):
            profile.enable()

    def disable(self) -> None:
        for profile in (self._python, *self._scripted):
            profile.disable()

    def dump_string(self) -> str:
        return "\n\n".join(map(_table, self._dump_stats()))

    def dump(self) -> None:
        text.show(self.dump_string(), sys.stdout)

    def _dump_stats(self) -> list[Any]:
        python = self._python_sources()
        return [
            *(source for profile in self._scripted for source in profile._dump_stats()),
            *python,
        ]

    def _python_sources(self) -> list[_Source]:
        report = self._python.report()
        sources = []
        for (file, function), group in itertools.groupby(
            report.lines, lambda s: (s.file, s.function)
        ):
            lines = {line.line: _Line(line.hits, line.time_ns) for line in group}
            shown = report.sources[file]
            header = f"def {function.rpartition('.')[2]}("
            first = next(
                (n for n in range(min(lines), 0, -1) if header in shown.get(n, "")), min(lines)
            )
            texts = (
                shown.get(n, linecache.getline(file, n).rstrip())
                for n in range(first, max(lines) + 1)
            )
            sources.append(_Source(first, "".join(f"{line}\n" for line in texts), lines))
        return sources
