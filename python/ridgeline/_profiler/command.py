"""How `ridgeline profile` and `%%ridgeline` begin and end."""

import argparse
import tempfile
from pathlib import Path
from typing import TextIO

from ridgeline._profiler import outputs, text
from ridgeline._profiler.profile import LineProfile
from ridgeline._profiler.report import Report, ranked_path


class UnsavedError(Exception):
    """Says which report could not be written, and where the figures are instead."""


def _files(options: argparse.Namespace) -> dict[str, Path]:
    named = {"json": options.json, "html": options.html}
    return {kind: path for kind, path in named.items() if path is not None}


def check_files(options: argparse.Namespace) -> None:
    """Raises ValueError, so that a run is not wasted."""
    for kind, path in _files(options).items():
        try:
            outputs.check_replaceable(ranked_path(path), kind)
        except OSError as error:
            raise ValueError(f"--{kind} takes the name of a file to write: {error}") from None
    if options.json is not None and options.json == options.html:
        raise ValueError("--json and --html name the same file")


def _save(report: Report, files: dict[str, Path]) -> None:
    problems = []
    for kind, path in files.items():
        try:
            outputs.check_replaceable(ranked_path(path), kind)  # the program may have made one
            (report.save_json if kind == "json" else report.save_html)(path)
        except OSError as error:
            problems.append(f"--{kind} could not be written: {error}")
    if not problems:
        return
    try:
        spare = report.save_json(Path(tempfile.mkdtemp(prefix="ridgeline-"), "profile.json"))
        problems.append(f"The figures are saved in {spare}")
    except OSError as error:
        problems.append(f"Nor could the figures be saved elsewhere: {error}")
    raise UnsavedError("\n".join(problems))


def finish(profile: LineProfile, options: argparse.Namespace, out: TextIO) -> None:
    profile._switch_off(None)
    report = profile.report()
    try:
        text.show(text.render(report) or "No line ran.", out)
    finally:  # the reader may have gone
        _save(report, _files(options))
