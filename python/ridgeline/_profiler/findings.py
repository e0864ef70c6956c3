"""Says why a step is slow, and what to do about it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ridgeline._profiler import records
from ridgeline._profiler.records import Finding, LayerStats, LineStats, Phase, Place, SteadyStats

LEAST_SHARE = 0.1


@dataclasses.dataclass
class Clues:
    """What was seen during the run, besides time."""

    data_lines: set[Place | None] = dataclasses.field(default_factory=set)
    workers: int | None = None
    """Those of the last `DataLoader`."""
    unfused: dict[Place | None, str] = dataclasses.field(default_factory=dict)
    """The optimisers that could be fused, by the line of their step."""


class StepTimes(NamedTuple):
    """As in src/profiler/step_clock.h."""

    gpu_ns: list[int]
    idle_ns: list[int]
    wait_ns: int


_Trouble = tuple[str, int, str, Place | None]
"""A finding's kind, nanoseconds, text and line."""


def _most(lines: Iterable[LineStats], figure: Callable[[LineStats], int]) -> Place | None:
    line = max(lines, key=figure, default=None)
    return None if line is None else (line.file, line.line)


def norms_ns(steady: SteadyStats) -> int:
    """Of the norms that `accelerate` would take, on the device that does the work."""
    figure: Callable[[LayerStats], int] = records.gpu_ns if steady.gpu_ns else records.host_ns
    ns = sum(figure(layer) for layer in steady.layers if layer.replaceable)
    # Threads or streams that run at once do more than a step's worth of work.
    return ns * steady.time_ns // max(sum(map(figure, steady.layers)), steady.time_ns, 1)


def _input(steady: SteadyStats, times: StepTimes, clues: Clues) -> _Trouble:
    if clues.workers is None:
        advice = "Prepare batches ahead of it, as a DataLoader with num_workers does."
    else:
        advice = (
            f"Raise the DataLoader's num_workers from {clues.workers}, with"
            " persistent_workers=True, or make each sample cheaper to load."
        )
    lines = (line for line in steady.lines if (line.file, line.line) in clues.data_lines)
    place = _most(lines, lambda line: line.time_ns)
    return "input", times.idle_ns[Phase.DATA], f"The loop waits for data. {advice}", place


def _norms(steady: SteadyStats, place: Place | None) -> _Trouble:
    kinds = ", ".join(sorted({layer.kind for layer in steady.layers if layer.replaceable}))
    text = f"Norms take this much ({kinds}). ridgeline.accelerate(model) makes them faster."
    return "norms", norms_ns(steady), text, place


def _optimiser(steady: SteadyStats, times: StepTimes, clues: Clues) -> _Trouble:
    ns = times.gpu_ns[Phase.OPTIMISER] + times.idle_ns[Phase.OPTIMISER]
    lines = [line for line in steady.lines if (line.file, line.line) in clues.unfused]
    if None not in clues.unfused:  # other lines may have optimisers that are fused
        ns = min(ns, sum(line.time_ns + line.gpu_ns for line in lines))
    place = _most(lines, records.cost_ns)
    text = f"The optimiser is not fused. Pass fused=True to {clues.unfused.get(place, 'it')}."
    return "optimiser", ns, text, place


def _idle_gpu(steady: SteadyStats, wait_ns: int, idle_ns: int) -> Iterator[_Trouble]:
    # Without its waits the host would run ahead, and fill that much of the GPU's idle time.
    stalled_ns = min(wait_ns, idle_ns)
    text = (
        "This line waits for the GPU, which then runs out of work. Keep results on the GPU and read"
        " them rarely, and copy from pinned memory with non_blocking=True."
    )
    yield "wait", stalled_ns, text, _most(steady.lines, lambda line: line.wait_ns)
    text = (
        "The host limits the GPU, which is idle for this long. Use a larger batch, or replay CUDA"
        " graphs: ridgeline.accelerate(model, graphs=True) for inference, or"
        " torch.cuda.make_graphed_callables for training."
    )
    busiest = _most(steady.lines, lambda line: line.self_ns - line.wait_ns)
    yield "host", idle_ns - stalled_ns, text, busiest


def find(
    steady: SteadyStats, times: StepTimes, clues: Clues, norms_line: Place | None
) -> list[Finding]:
    """No idle time is counted for two of them."""
    least_ns = max(LEAST_SHARE * steady.time_ns, 1)
    troubles = [_input(steady, times, clues), _norms(steady, norms_line)]
    idle_ns = steady.idle_ns - times.idle_ns[Phase.DATA]
    if (update := _optimiser(steady, times, clues))[1] >= least_ns:
        troubles.append(update)
        idle_ns -= times.idle_ns[Phase.OPTIMISER]
    if steady.gpu_ns:
        troubles += _idle_gpu(steady, times.wait_ns, idle_ns)
    findings = (
        Finding(kind, ns / steady.time_ns, text, *(place or ("", 0)))
        for kind, ns, text, place in troubles
        if ns >= least_ns
    )
    return sorted(findings, key=lambda finding: finding.share, reverse=True)
