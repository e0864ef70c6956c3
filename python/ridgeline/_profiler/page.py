"""Reports as one HTML page, which fetches nothing."""

import html
import string
from collections.abc import Iterable, Mapping
from pathlib import Path

from ridgeline._profiler import text
from ridgeline._profiler.records import PARTS, Finding, Measurements, Place
from ridgeline._profiler.view import Row, Table, View, duration, short_place

# A whole library has far more lines than anyone reads. These keep a page under 2 MB.
_LINES, _LAYERS, _KINDS, _OUTSIDE, _CHARACTERS = 400, 1500, 100, 20, 200
_OPEN_FROM_HEAT = 0.3

Anchors = Mapping[Place | None, str]


def escaped(value: str) -> str:
    return html.escape(text.printable(value))


def _cut(value: str) -> str:
    return escaped(value if len(value) <= _CHARACTERS else f"{value[:_CHARACTERS]}…")


def _link(label: str, anchor: str | None) -> str:
    return _cut(label) if anchor is None else f'<a href="#{anchor}">{_cut(label)}</a>'


def _row(row: Row, label: str, attributes: str = "", sorts: bool = True) -> str:
    figures = "".join(
        f'<td data-value="{cell.value}">{cell.text}' if sorts else f"<td>{cell.text}"
        for cell in row.figures
    )
    hint = f' <span class="hint">{escaped(row.hint)}</span>' if row.hint else ""
    style = f' style="--heat:{row.heat:.3f};--depth:{row.depth}"' if row.heat or row.depth else ""
    return f"<tr{attributes}{style}><td>{label}{figures}<td><code>{_cut(row.detail)}</code>{hint}"


def _section(shown: Table, headings: Iterable[str], rows: Iterable[str], attributes: str) -> str:
    head = "".join(f'<th scope="col">{heading}' for heading in headings)
    body = "\n".join(rows)
    return (
        f"<h2>{escaped(shown.title)}</h2>\n<div {attributes}>"
        f"<table><thead><tr>{head}<tbody>\n{body}\n</table></div>"
    )


def table(shown: Table, anchors: Anchors) -> str:
    """One that sorts. A row with deeper ones after it folds. Empty if it has no rows."""
    rows = []
    for row, following in zip(shown.rows, [*shown.rows[1:], None], strict=False):
        label = _link(row.label, anchors.get(row.place))
        if following is not None and following.depth > row.depth:
            is_open = str(row.depth == 0 or row.heat >= _OPEN_FROM_HEAT).lower()
            label = f'<button aria-expanded="{is_open}">{label}</button>'
        rows.append(_row(row, label))
    names = (shown.label, *shown.figures, shown.detail)
    headings = (f"<button>{name}</button>" if name else "" for name in names)
    return _section(shown, headings, rows, f'id="{shown.key}" class="sorts"') if rows else ""


def _listing(shown: Table, anchors: Anchors) -> str:
    rows = (
        _row(row, row.label, f' id="{anchors[row.place]}"' if row.place in anchors else "", False)
        for row in shown.rows
    )
    return _section(shown, (shown.label, *shown.figures, shown.detail), rows, 'class="source"')


def bar(parts: list[tuple[str, float, float]], length: float = 1) -> str:
    """From each part's name, nanoseconds and share."""
    known = [(name, duration(ns), share) for name, ns, share in parts if name in PARTS]
    pieces = "".join(
        f'<span class="{name}" style="flex:{share:.4f}" title="{name}: {time}"></span>'
        for name, time, share in known
    )
    legend = "".join(
        f'<li><span class="{name}"></span>{name} {share:.0%} <small>{time}</small>'
        for name, time, share in known
    )
    return (
        f'<div class="bar" style="width:{length:.1%}">{pieces}</div><ul class="key">{legend}</ul>'
    )


def _finding(finding: Finding, anchors: Anchors) -> str:
    place = finding.file, finding.line
    return (
        f"<li><strong>{finding.share:.0%}</strong>"
        f"<p>{escaped(finding.text)} {_link(short_place(*place), anchors.get(place))}"
    )


def _opening(view: View, anchors: Anchors) -> list[str]:
    if not (headline := view.headline()):
        return []
    found = "".join(_finding(finding, anchors) for finding in view.report.findings)
    return [
        f"<p>{' '.join(headline)}</p>",
        bar(view.parts()),
        "<h2>Findings</h2>",
        f'<ol id="findings">{found}</ol>' if found else f"<p>{escaped(view.verdict())}</p>",
    ]


def note(words: str) -> str:
    return f'<p class="note">{escaped(words)}</p>'


def document(title: str, parts: Iterable[str]) -> str:
    template = Path(__file__).with_suffix(".html").read_text("utf-8")
    return string.Template(template).substitute(title=title, body="\n".join(filter(None, parts)))


def render(report: Measurements) -> str:
    view = View(report)
    hottest, outside = view.hottest(_LINES), view.outside(_OUTSIDE)
    places = {row.place for row in (*hottest.rows, *outside.rows) if row.place}
    places |= {(finding.file, finding.line) for finding in report.findings if finding.file}
    anchors: Anchors = {place: f"line-{index}" for index, place in enumerate(sorted(places))}
    lines = {(line.file, line.line): line for line in view.stats.lines}
    # The file of the hottest line comes first.
    order = [row.place for row in hottest.rows if row.place] + sorted(places)
    listings = view.listings((lines[place] for place in places if place in lines), order)
    omitted = len(lines) - len(places & lines.keys())
    return document(
        "profile",
        [
            *_opening(view, anchors),
            *map(note, view.notes()),
            table(view.layers(_LAYERS), anchors),
            table(view.kinds(_KINDS), anchors),
            table(hottest, anchors) or "<p>No line ran.</p>",
            f"<p>{omitted:,} colder lines are only in the JSON.</p>" * bool(omitted),
            table(outside, anchors),
            *(_listing(listing, anchors) for listing in listings),
        ],
    )
