"""The timers that all workloads share."""

import gc
import itertools
import math
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

Key = TypeVar("Key")

_CALLS_A_TURN = 10
ROTATED_BYTES = 300_000_000
"""Inputs are rotated through this much memory, so that no call finds its data in a cache."""


def copies_to_rotate(shape: Sequence[int], dtype: torch.dtype) -> int:
    return max(math.ceil(ROTATED_BYTES / (math.prod(shape) * dtype.itemsize)), 2)


def compiled(function: Any) -> Any:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def check_close(name: str, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """A wrong kernel must not be timed. The tests hold the strict comparison."""
    for found, expected in pairs:
        error = ((found - expected).norm() / expected.norm()).item()
        if not error < 1e-2:
            raise RuntimeError(f"{name}: Ridgeline differs from PyTorch by {error:.1e}")


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in info if line.startswith("model name")]
    return f"{models[0] if models else platform.machine()}, {torch.get_num_threads()} threads"


def wall_seconds(work: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def seconds_in_turns(
    work: Mapping[Key, Callable[[], object]], turns: int, device: torch.device
) -> dict[Key, float]:
    """The median wall time of each.

    They take turns, so that a drift in speed hits all alike. A turn is several calls, so caches
    are as warm as in a loop over one model.
    """
    times: dict[Key, list[float]] = {key: [] for key in work}
    for _ in range(turns):
        for key, call in work.items():
            times[key] += [wall_seconds(call, device) for _ in range(_CALLS_A_TURN)]
    return {key: statistics.median(seconds) for key, seconds in times.items()}


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def microseconds_per_call(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The median over rounds of all `calls`. On a GPU each is a graph, without host time."""

    def run_round() -> list[object]:
        return [call() for call in calls]  # kept, so that the outputs rotate too

    if device.type == "cpu":
        calls[0]()
        return (
            statistics.median(wall_seconds(run_round, device) for _ in range(3)) / len(calls) * 1e6
        )

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            calls[0]()
        # Not `torch.cuda.graph`, whose garbage collection would take most of the benchmark's time.
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        graph.capture_begin()
        run_round()
        graph.capture_end()
    time.sleep(0.15)  # kernels run slower for a moment after memory has been freed

    events = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    for _ in range(3):
        graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    rounds = [a.elapsed_time(b) for a, b in itertools.pairwise(events)]
    return float(statistics.median(rounds)) / len(calls) * 1e3
