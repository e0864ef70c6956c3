"""Whole training steps."""

import dataclasses
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ridgeline._accelerate import accelerate
from ridgeline._bench import timing, unet
from ridgeline._bench.result import COMPILED, EAGER, OURS, Result

_WARM_UP, _ROUNDS, _STEPS_A_ROUND = 3, 3, 5


class Trainer:
    """Forward, cross entropy, backward and SGD; on a GPU under float16 autocast."""

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        self.model, self.images, self.labels = model, images, labels
        self.optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
        self.output = torch.empty(0)

    def step(self) -> None:
        self.optimiser.zero_grad()
        device = self.images.device.type
        with torch.autocast(device, torch.float16, enabled=device == "cuda"):
            output = self.model(self.images)
        # By hand, because PyTorch's reducing loss kernel for images takes one block per sample.
        loss = nn.functional.cross_entropy(output.float(), self.labels, reduction="none").mean()
        loss.backward()
        self.optimiser.step()
        self.output = output.detach()


def _unet(device: torch.device) -> tuple[nn.Module, Tensor, Tensor]:
    if device.type == "cuda":
        return unet.UNet3d(), *unet.batch(128, device)
    return unet.UNet3d(unet.WIDTHS[:3]), *unet.batch(32, device)


def _resnet(device: torch.device) -> tuple[nn.Module, Tensor, Tensor]:
    import torchvision

    images = torch.randn(256 if device.type == "cuda" else 4, 3, 224, 224, device=device)
    return torchvision.models.resnet50(), images, torch.randint(1000, (len(images),), device=device)


@dataclasses.dataclass(frozen=True)
class ModelWorkload:
    name: str
    build: Callable[[torch.device], tuple[nn.Module, Tensor, Tensor]]
    channels_last: bool
    """Also whether torch.compile runs: this is its better layout."""

    def _trainer(self, implementation: str, device: torch.device) -> Trainer:
        torch.backends.cudnn.benchmark = True
        torch.manual_seed(0)
        model, images, labels = self.build(device)
        model.to(device)
        if self.channels_last:
            layout = torch.channels_last if images.dim() == 4 else torch.channels_last_3d
            model.to(memory_format=layout)  # type: ignore[call-overload]
            images = images.to(memory_format=layout)
        if implementation == OURS:
            accelerate(model)
        if implementation == COMPILED:
            torch.compiler.reset()
            model.compile(dynamic=False)
        return Trainer(model, images, labels)

    def compile_peer(self, device: torch.device) -> None:
        if self.channels_last:
            self._trainer(COMPILED, device).step()

    def _time(self, implementation: str, device: torch.device) -> tuple[float, float]:
        timing.release_memory(device)
        trainer = self._trainer(implementation, device)
        for _ in range(_WARM_UP):
            trainer.step()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()

        def run_round() -> None:
            for _ in range(_STEPS_A_ROUND):
                trainer.step()

        seconds = statistics.median(timing.wall_seconds(run_round, device) for _ in range(_ROUNDS))
        peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
        return seconds / _STEPS_A_ROUND * 1e3, peak / 1e6

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        names = [OURS, EAGER] + [COMPILED] * (with_compile and self.channels_last)
        found = {name: self._time(name, device) for name in names}
        times = {name: {"step": milliseconds} for name, (milliseconds, _) in found.items()}
        peaks = {name: peak for name, (_, peak) in found.items()}
        extras = {"peak MB": peaks} if device.type == "cuda" else {}
        return Result(self.name, "Training step, ms", times, extras=extras)


WORKLOADS = [
    ModelWorkload("model-unet3d-cl", _unet, True),
    ModelWorkload("model-unet3d", _unet, False),
    ModelWorkload("model-resnet50-cl", _resnet, True),
]
