"""The norms through JAX, beside XLA's fusion of the formula and our route through PyTorch."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

import ridgeline.nn
from ridgeline._accelerate import accelerate
from ridgeline._bench import norms, timing
from ridgeline._bench.result import OURS, Result

XLA, PYTORCH = "XLA", "through PyTorch"
_MOST_COPIES = 128  # what a profile takes quickly, and still more than a GPU's cache


@dataclasses.dataclass(frozen=True)
class JaxWorkload:
    norm: norms.NormWorkload

    @property
    def name(self) -> str:
        return f"jax-{self.norm.name}"

    def compile_peer(self, device: torch.device) -> None:
        """XLA is quick enough."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card
        from ridgeline._bench import xla_steps

        norm = self.norm
        torch.manual_seed(0)
        copies = min(timing.copies_to_rotate(norm.shape, norm.dtype), _MOST_COPIES)
        rotation = [norm.operands(device) for _ in range(copies)]
        block = accelerate(norm.block(device, ridgeline.nn))
        arrays = [xla_steps.operands_of(block, *each) for each in rotation]
        steps = {OURS: xla_steps.phases(norm, fused=True), XLA: xla_steps.phases(norm, fused=False)}
        last = list(norm.phases())[-1]
        xla_steps.check_close(self.name, *(each[last](*arrays[0]) for each in steps.values()))

        def rounds(phase: Callable[..., object], operands: list[Any]) -> timing.Calls:
            return [functools.partial(phase, *each) for each in operands]

        rivals: dict[tuple[str, str], timing.Calls] = {}
        for label, phase in norm.phases().items():
            rivals |= {(name, label): rounds(steps[name][label], arrays) for name in steps}
            rivals[PYTORCH, label] = rounds(functools.partial(phase, block), rotation)
        if device.type == "cuda":
            each = {key: timing.busy_microseconds(calls) for key, calls in rivals.items()}
        else:
            each = timing.microseconds_each(rivals, device)
        times = {
            name: {label: each[name, label] for label in norm.phases()}
            for name in (OURS, PYTORCH, XLA)
        }
        ratios = {
            "speed-up over XLA": each[XLA, last] / each[OURS, last],
            "time over PyTorch's route": each[OURS, last] / each[PYTORCH, last],
        }
        setup = dataclasses.asdict(norm) | {"dtype": timing.dtype_name(norm.dtype)}
        return Result(self.name, "Through JAX, µs", times, ratios=ratios, setup=setup)


def workloads(device: torch.device) -> list[JaxWorkload]:
    return [
        JaxWorkload(norm)
        for norm in norms.workloads(device)
        if norm not in norms.NEIGHBOURS
        and norm.layout == "last"
        and norm.mode != "running_statistics"
    ]
