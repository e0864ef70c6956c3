"""`ridgeline compare`."""

import sys
from pathlib import Path

from ridgeline._cli import UsageError
from ridgeline._profiler import compare, outputs, text
from ridgeline._profiler.report import Report


def run(before: Path, after: Path, html: Path | None) -> None:
    try:
        comparison = compare.Comparison(Report.load(before), Report.load(after))
        if html is not None:
            outputs.check_replaceable(html, "html")
            html.write_text(compare.as_page(comparison), encoding="utf-8")
    except (OSError, ValueError) as error:
        raise UsageError(error) from None
    text.show(compare.as_text(comparison), sys.stdout)
