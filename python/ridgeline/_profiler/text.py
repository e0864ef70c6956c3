"""Reports as plain text."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import TextIO

from ridgeline._profiler.records import Finding, Measurements
from ridgeline._profiler.view import Row, Table, View, short_place, whole_run

_LINES, _LAYERS, _KINDS, _OUTSIDE = 15, 12, 6, 5
_WIDTH = 100


def printable(text: str) -> str:
    """Source must not drive the terminal, nor hold what cannot be encoded."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.expandtabs(4))


def show(text: str, out: TextIO) -> None:
    encoding = getattr(out, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=out, flush=True)


def columns(rows: Sequence[Sequence[str]], left_aligned: int) -> str:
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


def _detail(row: Row) -> str:
    return f"{row.detail}  <- {row.hint}" if row.hint else row.detail


def table(shown: Table) -> str:
    """Empty if it has no rows."""
    rows = [[*shown.figures, shown.label, shown.detail]] + [
        [*(cell.text for cell in row.figures), "  " * row.depth + row.label, _detail(row)]
        for row in shown.rows
    ]
    return f"{printable(shown.title)}\n{columns(rows, 2)}" if shown.rows else ""


def _listing(shown: Table) -> str:
    rows = [[shown.label, *shown.figures, shown.detail]] + [
        [row.label, *(cell.text for cell in row.figures), _detail(row)] for row in shown.rows
    ]
    return f"{printable(shown.title)}\n{columns(rows, 1)}"


def paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))


def _finding(finding: Finding) -> str:
    place = short_place(finding.file, finding.line)
    words = printable(f"{place}: {finding.text}" if place else finding.text)
    share = f"{finding.share:5.0%}  "
    wrapper = textwrap.TextWrapper(_WIDTH, share, " " * len(share), break_on_hyphens=False)
    return wrapper.fill(words)


def _opening(view: View) -> list[str]:
    if not (headline := view.headline()):
        return []
    parts = ", ".join(f"{printable(name)} {share:.0%}" for name, _, share in view.parts())
    found = "\n".join(map(_finding, view.report.findings))
    return [
        f"Findings, as shares of a step\n{found}"
        if found
        else textwrap.fill(printable(view.verdict()), _WIDTH),
        f"{textwrap.fill(' '.join(headline), _WIDTH)}\nIts parts: {parts}",
    ]


def render(report: Measurements, with_source: bool = False) -> str:
    view, totals = View(report), View(report, whole_run(report))
    listings = totals.listings(report.lines) if with_source else ()
    tables = view.layers(_LAYERS), view.kinds(_KINDS)
    body = paragraphs(
        [
            *_opening(view),
            *map(table, tables),
            *map(_listing, listings),
            table(view.hottest(_LINES)),
            table(view.outside(_OUTSIDE)),
        ]
    )
    return "\n".join(filter(None, [body, *map(printable, view.notes())]))
