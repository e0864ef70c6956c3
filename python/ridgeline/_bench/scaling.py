"""How a norm's step on the CPU follows the number of threads and the size of the tensor."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable

import torch

import ridgeline.nn
from ridgeline._accelerate import accelerate
from ridgeline._bench import norms, timing
from ridgeline._bench.result import OURS, Result, Workload

STREAM = "stream"
_SMALL_BYTES = 100_000_000
_LEAST_MEMORY = 12e9
"""The size workloads hold about half of this."""


def _rivals(
    norm: norms.NormWorkload, copies: int, device: torch.device
) -> dict[str, list[Callable[[], object]]]:
    step = functools.partial(norm.phases()["step"], accelerate(norm.block(device, ridgeline.nn)))
    rotation = [norm.operands(device) for _ in range(copies)]
    return {
        name: [functools.partial(call, *operands) for operands in rotation]
        for name, call in ((OURS, step), (STREAM, norms.stream_over))
    }


def _milliseconds(
    settings: dict[str, dict[str, list[Callable[[], object]]]], device: torch.device
) -> dict[str, dict[str, float]]:
    """By rival, then by setting."""
    flat = {(name, at): calls for at, rivals in settings.items() for name, calls in rivals.items()}
    found = timing.microseconds_each(flat, device)
    return {name: {at: found[name, at] / 1e3 for at in settings} for name in (OURS, STREAM)}


@dataclasses.dataclass(frozen=True)
class _Scaling:
    name: str
    norm: norms.NormWorkload

    def compile_peer(self, device: torch.device) -> None:
        """Nothing is compiled."""


def _on_threads(count: int, call: Callable[[], object]) -> object:
    torch.set_num_threads(count)
    return call()


class ThreadsWorkload(_Scaling):
    """Powers of two, up to the threads that PyTorch has."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        most = torch.get_num_threads()
        counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
        copies = timing.copies_to_rotate(self.norm.shape, self.norm.dtype)
        rivals = _rivals(self.norm, copies, device)
        settings: dict[str, dict[str, list[Callable[[], object]]]] = {
            str(count): {
                name: [functools.partial(_on_threads, count, call) for call in calls]
                for name, calls in rivals.items()
            }
            for count in counts
        }
        try:
            times = _milliseconds(settings, device)
        finally:
            torch.set_num_threads(most)
        gains = {f"gain of {name}": each["1"] / each[str(most)] for name, each in times.items()}
        table = f"Step on {' / '.join(settings)} threads, ms"
        return Result(self.name, table, times, ratios=gains, setup={"shape": self.norm.shape})


class SizeWorkload(_Scaling):
    """The first spatial axis grows, so each statistic does too."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        timing.release_memory(device)
        samples, channels, _, *rest = self.norm.shape
        layer_bytes = math.prod((samples, channels, *rest)) * self.norm.dtype.itemsize
        length = math.ceil(_SMALL_BYTES / layer_bytes)
        shapes = {f"{n}x": (samples, channels, n * length, *rest) for n in (1, 10)}
        settings = {
            label: _rivals(dataclasses.replace(self.norm, shape=shape), copies, device)
            for (label, shape), copies in zip(shapes.items(), (3, 1), strict=True)
        }
        times = _milliseconds(settings, device)
        growth = {f"growth of {name}": each["10x"] / each["1x"] for name, each in times.items()}
        table = "Step on 100 MB / 1 GB, ms"
        return Result(self.name, table, times, ratios=growth, setup=dict(shapes))


def workloads(device: torch.device) -> list[Workload]:
    if device.type != "cpu":
        return []
    names = ("in-unet3d-128-f32", "bn-resnet-stem-cl-f32", "gn-vae-1024-cl-bf16")
    chosen = [norm for norm in norms.workloads(device) if norm.name in names]
    kinds: dict[str, Callable[[str, norms.NormWorkload], Workload]] = {"threads": ThreadsWorkload}
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >= _LEAST_MEMORY:
        kinds["size"] = SizeWorkload
    return [
        kind(f"{prefix}-{norm.name}", norm) for prefix, kind in kinds.items() for norm in chosen
    ]
