"""The timers that all workloads share."""

import ctypes
import functools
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
Calls = Sequence[Callable[[], object]]

SHORT_NAMES = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.int8: "int8",
    torch.float8_e4m3fn: "fp8",
}
CPU_DTYPES = (torch.float32, torch.bfloat16)

_SETTLE_SECONDS = 0.15  # kernels run slower for a moment after memory has been freed
_CPU_ROUNDS = 5
_CPU_ELEMENTS = 12_000_000
ROTATED_BYTES = 300_000_000
"""Inputs are rotated through this much memory, so that no call finds its data in a cache."""


def copies_to_rotate(shape: Sequence[int], dtype: torch.dtype) -> int:
    return max(math.ceil(ROTATED_BYTES / (math.prod(shape) * dtype.itemsize)), 2)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def sized_for_cpu(shape: Sequence[int], kept: int) -> tuple[int, ...]:
    """6 to 12 million elements, by halving the longest axis but `kept` or doubling the first."""
    sizes = list(shape)
    others = [axis for axis in range(len(sizes)) if axis != kept]
    while math.prod(sizes) > _CPU_ELEMENTS:
        sizes[max(others, key=sizes.__getitem__)] //= 2
    while 2 * math.prod(sizes) <= _CPU_ELEMENTS:
        sizes[others[0]] *= 2
    return tuple(sizes)


def compiled(function: Any) -> Any:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def check_close(name: str, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """A wrong kernel must not be timed. The tests hold the strict comparison."""
    for found, expected in pairs:
        error = ((found - expected).norm() / expected.norm()).item()
        if not error < 1e-2:
            raise RuntimeError(f"{name}: the result differs from PyTorch's by {error:.1e}")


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
    work: Mapping[Key, Callable[[], object]],
    turns: int,
    device: torch.device,
    calls_a_turn: int = 10,
) -> dict[Key, float]:
    """The median wall time of each.

    They take turns, so that a drift in speed hits all alike. A turn is several calls, so caches
    are as warm as in a loop over one model.
    """
    times: dict[Key, list[float]] = {key: [] for key in work}
    for _ in range(turns):
        for key, call in work.items():
            times[key] += [wall_seconds(call, device) for _ in range(calls_a_turn)]
    return {key: statistics.median(seconds) for key, seconds in times.items()}


def keep_freed_memory() -> None:
    """Makes glibc reuse memory, as a GPU's allocator does, for the rest of the process.

    Otherwise every large result is new to the process, and page faults are most of what is timed.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _run_round(calls: Calls) -> list[object]:
    return [call() for call in calls]  # kept, so that the outputs rotate too


def microseconds_each(rivals: Mapping[Key, Calls], device: torch.device) -> dict[Key, float]:
    """The time of one call, as the median over rounds of a rival's calls.

    On a GPU a round is a graph, without host time. On the CPU, which others share, rivals take
    turns.
    """
    if device.type == "cuda":
        return {key: _graph_microseconds(calls) for key, calls in rivals.items()}
    rounds = {key: functools.partial(_run_round, calls) for key, calls in rivals.items()}
    for run in rounds.values():
        run()
    seconds = seconds_in_turns(rounds, _CPU_ROUNDS, device, calls_a_turn=1)
    return {key: seconds[key] / len(calls) * 1e6 for key, calls in rivals.items()}


def busy_microseconds(calls: Calls) -> float:
    """The time of one call during which the GPU runs something, whichever library launched it."""
    rounds = 5
    _run_round(calls)
    torch.cuda.synchronize()
    time.sleep(_SETTLE_SECONDS)
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        for _ in range(rounds):
            _run_round(calls)
        torch.cuda.synchronize()
    on_gpu = [event for event in profile.events() if event.device_type.name == "CUDA"]
    busy, reached = 0.0, -math.inf
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in on_gpu):
        busy += max(end - max(start, reached), 0)  # chained kernels overlap
        reached = max(reached, end)
    return busy / rounds / len(calls)


def time_phases(
    subjects: Mapping[str, Any],
    phases: Mapping[str, Callable[..., object]],
    stream: Callable[..., object],
    rotation: Sequence[Sequence[Any]],
    device: torch.device,
) -> tuple[dict[str, dict[str, float]], float]:
    """Microseconds of each `phase(subject, *operands)`, and of `stream(*operands)`."""
    work: dict[object, Callable[..., object]] = {stream: stream}
    for (name, subject), (label, phase) in itertools.product(subjects.items(), phases.items()):
        work[name, label] = functools.partial(phase, subject)
    times = microseconds_each(
        {key: [functools.partial(call, *each) for each in rotation] for key, call in work.items()},
        device,
    )
    by_subject = {name: {label: times[name, label] for label in phases} for name in subjects}
    return by_subject, times[stream]


def captured(calls: Calls) -> torch.cuda.CUDAGraph:
    """A round of the calls, ready to be timed."""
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
        _run_round(calls)
        graph.capture_end()
    time.sleep(_SETTLE_SECONDS)
    return graph


def _graph_microseconds(calls: Calls) -> float:
    graph = captured(calls)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    for _ in range(3):
        graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    rounds = [a.elapsed_time(b) for a, b in itertools.pairwise(events)]
    return float(statistics.median(rounds)) / len(calls) * 1e3
