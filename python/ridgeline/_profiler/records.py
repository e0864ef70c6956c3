"""A line's figures, and how the reports name and rank them."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class LineStats:
    file: str
    line: int
    function: str
    source: str
    hits: int
    time_ns: int
    """Host time with the lines that it calls."""
    self_ns: int
    gpu_ns: int
    """Of the work launched from this line, and from the code under it that is not followed."""
    backward_ns: int
    backward_gpu_ns: int
    replaceable: tuple[str, ...] = ()
    """The layers that it runs which `ridgeline.accelerate` would replace."""


TIMES = {
    "time_ns": "Time",
    "self_ns": "Self",
    "gpu_ns": "GPU",
    "backward_ns": "Backward",
    "backward_gpu_ns": "Back GPU",
}


@dataclasses.dataclass(frozen=True)
class Measurements:
    """What a report holds."""

    lines: list[LineStats]
    """By file, then by line."""
    gpu_ns_without_line: int
    warnings: list[str]
    """Why figures are missing or too low."""
    sources: dict[str, dict[int, str]] = dataclasses.field(repr=False)
    """By file and number, the text of the lines that ran and of a few around them."""


def times_in_use(lines: Sequence[LineStats]) -> dict[str, str]:
    return {
        name: heading
        for name, heading in TIMES.items()
        if name in ("time_ns", "self_ns") or any(getattr(line, name) for line in lines)
    }


def milliseconds(ns: int) -> str:
    return f"{ns / 1e6:.3f}" if ns else ""


def heat_among(lines: Sequence[LineStats]) -> Callable[[LineStats], float]:
    """A line's own host or GPU time, whichever is more, as a share of the hottest line's."""

    def cost(line: LineStats) -> int:
        return max(line.self_ns + line.backward_ns, line.gpu_ns + line.backward_gpu_ns)

    most = max(map(cost, lines), default=0) or 1
    return lambda line: cost(line) / most


def hint(line: LineStats) -> str:
    layers = ", ".join(line.replaceable)
    return f"ridgeline.accelerate replaces {layers}" if layers else ""


def place(line: LineStats) -> str:
    return f"{os.path.basename(line.file)}:{line.line}"


Listing = list[tuple[int, str, LineStats | None] | None]
"""Each line's number, text and figures. None stands for lines that are left out."""


def listings(
    lines: Sequence[LineStats], sources: Mapping[str, Mapping[int, str]]
) -> Iterator[tuple[str, Listing]]:
    by_file: dict[str, dict[int, LineStats]] = {}
    for line in lines:
        by_file.setdefault(line.file, {})[line.line] = line
    for file, ran in by_file.items():
        texts = {number: line.source for number, line in ran.items()} | {**sources.get(file, {})}
        rows: Listing = []
        for number in sorted(texts):
            if rows and number - 1 not in texts:
                rows.append(None)
            rows.append((number, texts[number], ran.get(number)))
        yield file, rows
