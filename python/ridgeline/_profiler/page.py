"""The report as one HTML page, which fetches nothing."""

import html
import string
from collections.abc import Iterable
from pathlib import Path

from ridgeline._profiler import records, text
from ridgeline._profiler.records import LineStats, Measurements


def _escaped(value: str) -> str:
    return html.escape(text.printable(value))


def _source(source: str, line: LineStats | None) -> str:
    hint = "" if line is None else _escaped(records.hint(line))
    badge = f' <span class="hint">{hint}</span>' if hint else ""
    return f'<td class="text"><code>{_escaped(source)}</code>{badge}</td>'


def _figures(line: LineStats | None, times: dict[str, str]) -> str:
    if line is None:
        return "<td></td>" * (1 + len(times))
    values = [getattr(line, name) for name in times]
    cells = [(line.hits, str(line.hits)), *((ns, records.milliseconds(ns)) for ns in values)]
    return "".join(f'<td data-value="{value}">{shown}</td>' for value, shown in cells)


def _heated_row(heat: float, cells: str, anchor: str = "") -> str:
    named = f' id="{anchor}"' if anchor else ""
    return f'<tr{named} style="--heat: {heat:.3f}">{cells}</tr>'


def _table(headings: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f'<th scope="col">{heading}</th>' for heading in headings)
    body = "\n".join(rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>\n{body}\n</tbody></table>"


def render(report: Measurements) -> str:
    times = records.times_in_use(report.lines)
    headings = ["Line", "Hits", *times.values(), "Source"]
    heat = records.heat_among(report.lines)
    order = {(line.file, line.line): index for index, line in enumerate(report.lines)}

    hottest = []
    for line in sorted(report.lines, key=heat, reverse=True):
        index = order[line.file, line.line]
        link = f'<a href="#line-{index}">{_escaped(records.place(line))}</a>'
        cells = f'<td class="text" data-value="{-index}">{link}</td>{_figures(line, times)}'
        hottest.append(_heated_row(heat(line), cells + _source(line.source.strip(), line)))

    files = []
    for file, listing in records.listings(report.lines, report.sources):
        rows = []
        for number, source, ran in (row or ("…", "", None) for row in listing):
            cells = f"<td>{number}</td>{_figures(ran, times)}{_source(source, ran)}"
            if ran is None:
                rows.append(f"<tr>{cells}</tr>")
            else:
                rows.append(_heated_row(heat(ran), cells, f"line-{order[file, ran.line]}"))
        files.append(f"<h2>{_escaped(file)}</h2>\n{_table(headings, rows)}")

    buttons = [*(f"<button>{heading}</button>" for heading in headings[:-1]), headings[-1]]
    template = Path(__file__).with_suffix(".html").read_text("utf-8")
    return string.Template(template).substitute(
        notes="\n".join(f'<p class="note">{_escaped(note)}</p>' for note in text.notes(report)),
        hottest=_table(buttons, hottest) if hottest else "<p>No line ran.</p>",
        files="\n".join(files),
    )
