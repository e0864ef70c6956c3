"""Inference at batch 1 with `graphs=True`."""

import copy
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ridgeline._accelerate import accelerate
from ridgeline._bench import timing, zoo
from ridgeline._bench.result import COMPILED, EAGER, OURS, Result, Workload

NO_GRAPHS = "without graphs"
_CALLS_TO_CAPTURE = 3
"""Both Ridgeline and the compiler are at full speed in this call."""
_COMPILED_TOO = (
    "torchvision-resnet18",
    "torchvision-mobilenet_v2",
    "timm-efficientnet_b0",
    "monai-UNet",
    "diffusers-UNet2DModel",
)


@dataclasses.dataclass(frozen=True)
class Replayed:
    architecture: zoo.Architecture

    @property
    def name(self) -> str:
        return f"graphs-{self.architecture.package}-{self.architecture.title}"

    def compile_peer(self, device: torch.device) -> None:
        """The time that compiling takes is one of the figures."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        torch.backends.cudnn.benchmark = False
        with device:
            eager = self.architecture.model().eval()
        x = torch.randn(1, *self.architecture.shape, device=device)
        inputs = (x, *self.architecture.conditioning(x))
        makers: dict[str, Callable[[nn.Module], Any]] = {
            OURS: functools.partial(accelerate, graphs=True),
            NO_GRAPHS: accelerate,
        }
        if with_compile and self.name.endswith(_COMPILED_TOO):
            torch.compiler.reset()
            makers[COMPILED] = functools.partial(torch.compile, mode="reduce-overhead")
        copies = {name: copy.deepcopy(eager) for name in makers}
        work = {EAGER: functools.partial(eager, *inputs)}

        def prepare(name: str) -> None:
            work[name] = functools.partial(makers[name](copies[name]), *inputs)
            for _ in range(_CALLS_TO_CAPTURE):
                work[name]()

        settings: Any = torch.compiler.config
        with torch.inference_mode(), settings.patch(force_disable_caches=True):
            # In float64, since random weights may give values whose squares underflow.
            expected = zoo.first_tensor(work[EAGER]()).double()
            waits = {n: timing.wall_seconds(functools.partial(prepare, n), device) for n in makers}
            timing.check_close(self.name, [(zoo.first_tensor(work[OURS]()).double(), expected)])
            seconds = timing.seconds_in_turns(work, zoo.TURNS, device, zoo.CALLS_A_TURN)
        return Result(
            self.name,
            "Replayed at batch 1, µs",
            {name: {"inference": seconds[name] * 1e6} for name in (*makers, EAGER)},
            extras={"ms until fast": {n: waits[n] * 1e3 for n in makers if n != NO_GRAPHS}},
            by_peer=True,
            setup={"shape": x.shape},
        )


class NewShapes:
    """What `graphs=True` costs where it can never replay."""

    name = "graphs-new-shapes-resnet18"

    def compile_peer(self, device: torch.device) -> None:
        """It has no compiled peer."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        torch.backends.cudnn.benchmark = False
        with device:
            model = zoo.ARCHITECTURES[0].model().eval()
        models = {
            name: accelerate(copy.deepcopy(model), graphs=name == OURS)
            for name in (OURS, NO_GRAPHS)
        }
        times: dict[str, list[float]] = {name: [] for name in models}
        used = []
        with torch.inference_mode():
            for turn, sides in enumerate(itertools.product(range(208, 228), repeat=2)):
                x = torch.randn(1, 3, *sides, device=device)
                model(x)  # cuDNN plans for the new shape, which would hide our share
                for name in sorted(models, reverse=turn % 2 == 1):
                    call = functools.partial(models[name], x)
                    times[name].append(timing.wall_seconds(call, device))
                del x, call
                used.append(torch.cuda.memory_allocated(device))
        medians = {name: statistics.median(seconds) * 1e6 for name, seconds in times.items()}
        return Result(
            self.name,
            "Shapes that never repeat, µs",
            {name: {"inference": time} for name, time in medians.items()},
            extras={"kB gained": {OURS: (used[-1] - used[0]) / 1e3}},
            ratios={"time with graphs": medians[OURS] / medians[NO_GRAPHS]},
        )


def workloads(device: torch.device) -> list[Workload]:
    return [*map(Replayed, zoo.ARCHITECTURES), NewShapes()] if device.type == "cuda" else []
