"""The report as plain text."""

from collections.abc import Sequence
from typing import TextIO

from ridgeline._profiler import records
from ridgeline._profiler.records import LineStats, Measurements

_HOTTEST = 15


def printable(text: str) -> str:
    """Source must not drive the terminal, nor hold what cannot be encoded."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.expandtabs(4))


def show(text: str, out: TextIO) -> None:
    encoding = getattr(out, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=out, flush=True)


def table(rows: Sequence[Sequence[str]], left_aligned: int) -> str:
    """The last `left_aligned` columns are text, and the others numbers."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.rjust] * (len(widths) - left_aligned) + [str.ljust] * left_aligned
    return "\n".join(
        "  ".join(
            f(cell, width) for f, cell, width in zip(aligns, row, widths, strict=True)
        ).rstrip()
        for row in rows
    )


def _figures(line: LineStats | None, times: dict[str, str]) -> list[str]:
    if line is None:
        return [""] * (1 + len(times))
    return [str(line.hits), *(records.milliseconds(getattr(line, name)) for name in times)]


def _hinted(source: str, line: LineStats | None) -> str:
    return f"{source}  <- {records.hint(line)}" if line and line.replaceable else source


def notes(report: Measurements) -> list[str]:
    if not report.gpu_ns_without_line:
        return report.warnings
    homeless = records.milliseconds(report.gpu_ns_without_line)
    return [f"GPU time without a line: {homeless} ms", *report.warnings]


def hottest(report: Measurements) -> str:
    parts = [printable(note) for note in notes(report)]
    if report.lines:
        times = records.times_in_use(report.lines)
        ranked = sorted(report.lines, key=records.heat_among(report.lines), reverse=True)
        rows = [["Hits", *times.values(), "Line", "Source"]] + [
            [*_figures(line, times), records.place(line), _hinted(line.source.strip(), line)]
            for line in ranked[:_HOTTEST]
        ]
        parts.insert(0, f"Hottest lines, in ms\n{table(rows, 2)}")
    return "\n".join(parts)


def everything(report: Measurements) -> str:
    times = records.times_in_use(report.lines)
    parts = []
    for file, listing in records.listings(report.lines, report.sources):
        rows = [["Line", "Hits", *times.values(), "Source"]]
        for number, source, line in (row or ("...", "", None) for row in listing):
            rows.append([str(number), *_figures(line, times), _hinted(source, line)])
        parts.append(f"{printable(file)}, in ms\n{table(rows, 1)}")
    return "\n\n".join([*parts, hottest(report)])
