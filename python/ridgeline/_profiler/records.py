"""What a report holds."""

import dataclasses
import enum


class Phase(enum.IntEnum):
    """As in src/profiler/counts.h."""

    OTHER = 0
    DATA = 1
    FORWARD = 2
    BACKWARD = 3
    OPTIMISER = 4


Place = tuple[str, int]
"""A file and a line."""

CONTEXT = 3
"""How many lines of source are kept on each side of one that ran."""

PARTS = ("data", "forward", "backward", "optimiser", "other", "idle")
TIMES = {
    "time_ns": "Time",
    "self_ns": "Self",
    "gpu_ns": "GPU",
    "backward_ns": "Backward",
    "backward_gpu_ns": "Back GPU",
    "wait_ns": "Wait",
}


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
    wait_ns: int = 0
    """Host time spent waiting for the GPU."""
    peak_bytes: int = 0
    """The most GPU memory in use while it ran."""


@dataclasses.dataclass(frozen=True)
class LayerStats:
    """As for a line, only `time_ns` includes the layers inside it."""

    model: str
    """The class of the outermost module, with a number if there are several."""
    name: str
    """As in that module's `named_modules`."""
    kind: str
    calls: int
    time_ns: int
    self_ns: int
    gpu_ns: int
    backward_ns: int
    backward_gpu_ns: int
    wait_ns: int
    replaceable: bool
    """Whether `ridgeline.accelerate` would take it."""


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str
    share: float
    """Of a step's time."""
    text: str
    file: str
    """Empty if no followed line was running."""
    line: int


@dataclasses.dataclass(frozen=True)
class SteadyStats:
    """Sums over the steps after the warm-up. If there are none, over the whole profile."""

    steps: int
    """Zero for the whole profile."""
    parts: dict[str, int]
    """Nanoseconds for each of `PARTS`, which add up to the time."""
    gpu_ns: int
    idle_ns: int
    """Of the GPU, if it was used. Unlike the part of that name, it includes waiting for data."""
    lines: list[LineStats] = dataclasses.field(repr=False)
    layers: list[LayerStats] = dataclasses.field(repr=False)

    @property
    def time_ns(self) -> int:
        return sum(self.parts.values())


@dataclasses.dataclass(frozen=True)
class Measurements:
    lines: list[LineStats]
    """By file, then by line."""
    gpu_ns_without_line: int
    warnings: list[str]
    """Why figures are missing or too low."""
    sources: dict[str, dict[int, str]] = dataclasses.field(repr=False)
    """By file and number, the text of the lines that ran and of a few around them."""
    steps: int = 0
    time_ns: int = 0
    layers: list[LayerStats] = dataclasses.field(default_factory=list)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    """The largest first."""
    steady: SteadyStats | None = None
    """None in a file of the first release."""


def host_ns(record: LineStats | LayerStats) -> int:
    """Its own, forward and backward."""
    return record.self_ns + record.backward_ns


def gpu_ns(record: LineStats | LayerStats) -> int:
    return record.gpu_ns + record.backward_gpu_ns


def cost_ns(record: LineStats | LayerStats) -> int:
    """Its own work on the host or on the GPU, whichever is more. Waiting is no work."""
    return max(host_ns(record) - record.wait_ns, gpu_ns(record))
