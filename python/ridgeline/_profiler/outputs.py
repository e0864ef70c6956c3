"""The files that the commands write. One never takes the place of anything but another report."""

import re
from pathlib import Path

from ridgeline._profiler.report import FORMAT

_HEAD_BYTES = 1024
_OPENINGS = {
    "json": re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"format"\s*:\s*"%s"' % FORMAT.encode()),
    "html": re.compile(rb"<!doctype html>.*<title>Ridgeline (profile|comparison)</title>", re.S),
}


def is_report(path: Path, kind: str) -> bool:
    """`kind` is "json" or "html"."""
    with path.open("rb") as file:
        return _OPENINGS[kind].match(file.read(_HEAD_BYTES)) is not None


def check_replaceable(path: Path, kind: str) -> None:
    """Raises OSError if writing there would lose something."""
    if path.is_file() and path.stat().st_size > 0 and not is_report(path, kind):
        raise FileExistsError(f"{path} exists, and is no {kind.upper()} report of Ridgeline's")
