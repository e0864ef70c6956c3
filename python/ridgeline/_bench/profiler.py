"""What profiling costs, beside line_profiler and torch.profiler."""

import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import os
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from ridgeline._bench import timing
from ridgeline._bench.models import Trainer
from ridgeline._bench.result import OURS, Result, Workload
from ridgeline._profiler.records import gpu_ns
from ridgeline.profiler import LineProfile, Report

_ITERATIONS, _LINES_AN_ITERATION = 100_000, 3
_ROUNDS = 9
_PEER = "torch.profiler"


def _count() -> int:
    total = 0
    for value in range(_ITERATIONS):
        total += value
        total ^= 1
    return total


class LinesWorkload:
    name = "profiler-lines"

    def compile_peer(self, device: torch.device) -> None:
        """Nothing is compiled."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        import line_profiler

        def seconds(profile: Any) -> float:
            with profile:
                return timing.wall_seconds(_count, torch.device("cpu"))

        rivals = {OURS: LineProfile(_count), "line_profiler": line_profiler.LineProfiler(_count)}
        rounds: dict[str, list[float]] = {name: [] for name in rivals}
        for _ in range(9):
            for name, profile in rivals.items():
                rounds[name].append(seconds(profile) - seconds(contextlib.nullcontext()))
        scale = 1e9 / (_ITERATIONS * _LINES_AN_ITERATION)
        times = {name: {"line": statistics.median(added) * scale} for name, added in rounds.items()}
        return Result(self.name, "Time added to a Python line, ns", times)


def _resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


@dataclasses.dataclass
class _Training:
    """ResNet-18's steps, in a process of their own: torch.profiler never lets go of CUPTI."""

    device: torch.device
    trainer: Trainer
    steps: int

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.trainer.step()

    def step_ms(self, rounds: int = _ROUNDS) -> float:
        """The mean within a round, which counts work that a profiler does only now and then."""
        times = (
            timing.wall_seconds(lambda: self.run(self.steps), self.device) for _ in range(rounds)
        )
        return statistics.median(times) / self.steps * 1e3

    def ours(self) -> LineProfile:
        return LineProfile(["torchvision", Trainer])

    def without_and_with_ms(self) -> tuple[float, float]:
        """By turns, since a host's speed drifts. Reading a profile lets go of CUPTI."""
        profile, plain, profiled = self.ours(), [], []
        for _ in range(_ROUNDS):
            plain.append(self.step_ms(3))
            with profile:
                profiled.append(self.step_ms(3))
            profile.report()
        return statistics.median(plain), statistics.median(profiled)

    def memory_mb(self) -> dict[str, float]:
        """What a first profile adds to the process, after some steps and ten times as many."""
        before, added = _resident_mb(), {}
        with self.ours() as profile:
            for name, rounds in (("short", 2), ("long", 18)):
                self.step_ms(rounds)
                added[name] = _resident_mb() - before
        profile.report()
        return added

    def report_after(self, steps: int) -> tuple[Report, float]:
        """Also the milliseconds to make and print it."""
        milliseconds = []
        for _ in range(3):
            with self.ours() as profile:
                timing.wall_seconds(lambda: self.run(steps), self.device)
            start = time.perf_counter()
            report = profile.report()
            report.dump_string()
            milliseconds.append((time.perf_counter() - start) * 1e3)
        return report, statistics.median(milliseconds)


def _measure_training(name: str, device: torch.device) -> Result:
    import torchvision

    on_gpu = device.type == "cuda"
    images = torch.randn((16, 3, 224, 224) if on_gpu else (2, 3, 32, 32), device=device)
    labels = torch.randint(1000, (len(images),), device=device)
    trainer = Trainer(torchvision.models.resnet18().to(device), images, labels)
    training = _Training(device, trainer, 10 if on_gpu else 1)
    training.step_ms()

    before = training.step_ms()
    memory_mb = training.memory_mb()
    between, profiled = training.without_and_with_ms()
    report, short_ms = training.report_after(training.steps)
    _, long_ms = training.report_after(10 * training.steps)

    with torch.profiler.profile(with_stack=True):
        peer_ms = training.step_ms(3)
    with torch.profiler.profile(with_stack=True) as peer:
        timing.wall_seconds(lambda: training.run(training.steps), device)
    extras = {
        "unprofiled µs, before / between": {"before": before * 1e3, "between": between * 1e3},
        "report µs, short / long run": {"short": short_ms * 1e3, "long": long_ms * 1e3},
        "profile MB, short / long run": memory_mb,
    }
    if on_gpu:
        in_layers, on_lines = (sum(map(gpu_ns, each)) for each in (report.layers, report.lines))
        on_device = [e for e in peer.events() if e.device_type.name == "CUDA"]
        extras["GPU µs a step: in layers / all / peer's"] = {
            "in layers": in_layers / 1e3 / training.steps,
            OURS: (on_lines + report.gpu_ns_without_line) / 1e3 / training.steps,
            _PEER: sum(e.device_time for e in on_device if not e.is_user_annotation)
            / training.steps,
        }
    times = {OURS: {"step": profiled * 1e3}, _PEER: {"step": peer_ms * 1e3}}
    setup: dict[str, object] = {"shape": tuple(images.shape), "warnings": report.warnings}
    return Result(name, "Profiled training step, µs", times, extras=extras, setup=setup)


class TrainingWorkload:
    name = "profiler-resnet18"

    def compile_peer(self, device: torch.device) -> None:
        """Nothing is compiled."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            return pool.submit(_measure_training, self.name, device).result()


WORKLOADS: list[Workload] = [LinesWorkload(), TrainingWorkload()]
