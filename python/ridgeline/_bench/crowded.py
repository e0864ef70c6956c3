"""A step while another stream holds some multiprocessors, as a collective does."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import ridgeline.nn
from ridgeline._accelerate import accelerate
from ridgeline._bench import norms, timing
from ridgeline._bench.result import OURS, Result

HELD = 16
_REPLAYS = 8
_HOLD_MICROSECONDS = 100_000
# NCCL's blocks are of this size.
_THREADS, _SHARED_BYTES = 640, 82 << 10
_SOURCE = """
extern "C" __global__ void hold(int microseconds) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(start));
  do {
    __nanosleep(1000);
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  } while (now - start < 1000ULL * microseconds);
}
"""


@functools.cache
def _holding_kernel() -> Any:
    kernel = torch.cuda._compile_kernel(_SOURCE, "hold")
    kernel.set_shared_memory_config(_SHARED_BYTES)
    return kernel


def hold_multiprocessors(count: int, microseconds: int) -> torch.cuda.Stream:
    """Returns the stream that does so, once it has begun."""
    kernel, stream = _holding_kernel(), torch.cuda.Stream()
    torch.cuda.synchronize()
    kernel((count, 1, 1), (_THREADS, 1, 1), [microseconds], _SHARED_BYTES, stream)
    time.sleep(0.005)
    return stream


def microseconds(calls: timing.Calls, reserved: int, held: int) -> float:
    """The mean, since a median would hide a first call that waits for the other stream."""
    with mock.patch.dict(os.environ, RIDGELINE_RESERVED_SMS=str(reserved)):
        graph = timing.captured(calls)
    graph.replay()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if held:
        hold_multiprocessors(held, _HOLD_MICROSECONDS)
    start.record()
    for _ in range(_REPLAYS):
        graph.replay()
    end.record()
    torch.cuda.synchronize()
    return float(start.elapsed_time(end)) / _REPLAYS / len(calls) * 1e3


@dataclasses.dataclass(frozen=True)
class CrowdedWorkload:
    norm: norms.NormWorkload

    @property
    def name(self) -> str:
        return f"crowded-{self.norm.name}"

    def compile_peer(self, device: torch.device) -> None:
        """The peer is the same step on a card of its own."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        torch.manual_seed(0)
        block = accelerate(self.norm.block(device, ridgeline.nn))
        step: Callable[..., object] = self.norm.phases()["step"]
        calls = [functools.partial(step, block, *each) for each in self.norm.rotation(device)]
        found = {
            OURS: microseconds(calls, HELD, HELD),
            "alone": microseconds(calls, 0, 0),
            f"alone, {HELD} reserved": microseconds(calls, HELD, 0),
        }
        return Result(
            self.name,
            f"A step while another stream holds {HELD} multiprocessors, µs",
            {name: {"step": each} for name, each in found.items()},
            ratios={"crowded / alone": found[OURS] / found["alone"]},
        )


_NAMES = (
    "in-unet3d-128",
    "bn-resnet-56",
    "in-unet3d-64-cl",
    "bn-resnet-28-cl",
    "bn-resnet-7-cl",
    "bn-resnet-stem-cl",
    "gn-unet-64-cl",
)


def workloads(device: torch.device) -> list[CrowdedWorkload]:
    if device.type != "cuda":
        return []
    return [CrowdedWorkload(each) for each in norms.WORKLOADS if each.name in _NAMES]
