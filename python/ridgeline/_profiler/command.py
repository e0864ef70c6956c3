"""How `ridgeline profile` and `%%ridgeline` end."""

from pathlib import Path
from typing import TextIO

from ridgeline._profiler import text
from ridgeline._profiler.profile import LineProfile


def finish(profile: LineProfile, json: Path | None, html: Path | None, out: TextIO) -> None:
    profile._switch_off(None)
    report = profile.report()
    try:
        text.show(text.hottest(report) or "No line ran.", out)
    finally:  # the reader may have gone
        if json is not None:
            report.save_json(json)
        if html is not None:
            report.save_html(html)
