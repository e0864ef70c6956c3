"""`ridgeline bench`."""

import importlib.util
import re
from pathlib import Path

from ridgeline._bench import report, suite, timing
from ridgeline._cli import UsageError
from ridgeline._progress import with_progress


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    """Before the run, which takes minutes."""
    for flag, path in (("--json", json), ("--plot", plot)):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise UsageError(f"{flag} must name a file in a folder that exists, got {path}")
    if plot is not None and plot.suffix not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot must end in .png, .svg or .pdf, got {plot}")
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: pip install 'ridgeline[bench]'")


def run(filter: str, json: Path | None, plot: Path | None, no_compile: bool) -> None:
    device = timing.default_device()
    available = suite.workloads(device)
    try:
        chosen = [workload for workload in available if re.search(filter, workload.name)]
    except re.error as error:
        raise UsageError(f"the filter {filter!r} is no regular expression: {error}") from None
    if not chosen:
        names = ", ".join(workload.name for workload in available)
        raise UsageError(f"no workload matches {filter!r}; there are: {names}")
    _check_outputs(json, plot)

    if device.type == "cpu":
        timing.keep_freed_memory()
    if not no_compile:
        suite.compile_ahead(chosen, device)
    results = []
    try:
        for workload in with_progress(chosen, lambda workload: workload.name):
            results.append(workload.measure(device, not no_compile))
            if json is not None:
                report.write_json(results, device, json)
    finally:  # an interrupted run still shows what it has
        report.print_tables(results, device)
    if plot is not None:
        report.draw_chart(results, device, plot)
