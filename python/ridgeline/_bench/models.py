"""Whole models: training steps, and inference."""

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


class Predictor:
    """Inference; on a GPU, a float32 model runs under float16 autocast."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        self.model, self.images = model.eval(), images

    def step(self) -> None:
        mixed = self.images.is_cuda and self.images.dtype == torch.float32
        with torch.no_grad(), torch.autocast(self.images.device.type, torch.float16, mixed):
            self.model(self.images)


Setup = tuple[nn.Module, Tensor, Tensor | None]
"""A model, its input, and labels if it is to be trained."""


def _unet(device: torch.device) -> Setup:
    if device.type == "cuda":
        return unet.UNet3d(), *unet.batch(128, device)
    return unet.UNet3d(unet.WIDTHS[:3]), *unet.batch(32, device)


def _unet_on_one_patch(device: torch.device) -> Setup:
    model, images, _ = _unet(device)
    return model, images[:1], None


def _dynunet(device: torch.device) -> Setup:
    from monai.networks.nets import DynUNet

    levels = len(unet.WIDTHS) if device.type == "cuda" else 3
    sizes = ([3] * levels, [1] + [2] * (levels - 1), [2] * (levels - 1))
    return DynUNet(3, unet.MODALITIES, unet.CLASSES, *sizes), *_unet(device)[1:]


def _imagenet_batch(device: torch.device) -> tuple[Tensor, Tensor]:
    images = torch.randn(256 if device.type == "cuda" else 4, 3, 224, 224, device=device)
    return images, torch.randint(1000, (len(images),), device=device)


def _resnet(device: torch.device) -> Setup:
    import torchvision

    return torchvision.models.resnet50(), *_imagenet_batch(device)


def _efficientnet(device: torch.device) -> Setup:
    import timm

    return timm.create_model("efficientnet_b0"), *_imagenet_batch(device)


def _vae_decoder(device: torch.device) -> Setup:
    """Stable Diffusion's. Its image has eight times the side of its input."""
    from diffusers.models.autoencoders.vae import Decoder

    side, dtype = (128, torch.bfloat16) if device.type == "cuda" else (16, torch.float32)
    model = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), 2).to(dtype)
    return model, torch.randn(1, 4, side, side, dtype=dtype, device=device), None


@dataclasses.dataclass(frozen=True)
class ModelWorkload:
    name: str
    build: Callable[[torch.device], Setup]
    channels_last: bool
    """Also whether torch.compile runs: this is its better layout."""

    def _runner(self, implementation: str, device: torch.device) -> Trainer | Predictor:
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
        return Predictor(model, images) if labels is None else Trainer(model, images, labels)

    def compile_peer(self, device: torch.device) -> None:
        if self.channels_last:
            self._runner(COMPILED, device).step()

    def _time(self, implementation: str, device: torch.device) -> tuple[str, float, float]:
        """The phase, its milliseconds and the peak megabytes."""
        timing.release_memory(device)
        runner = self._runner(implementation, device)
        for _ in range(_WARM_UP):
            runner.step()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()

        def run_round() -> None:
            for _ in range(_STEPS_A_ROUND):
                runner.step()

        seconds = statistics.median(timing.wall_seconds(run_round, device) for _ in range(_ROUNDS))
        peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else 0
        phase = "step" if isinstance(runner, Trainer) else "inference"
        return phase, seconds / _STEPS_A_ROUND * 1e3, peak / 1e6

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        names = [OURS, EAGER] + [COMPILED] * (with_compile and self.channels_last)
        found = {name: self._time(name, device) for name in names}
        times = {name: {phase: milliseconds} for name, (phase, milliseconds, _) in found.items()}
        peaks = {name: peak for name, (*_, peak) in found.items()}
        extras = {"peak MB": peaks} if device.type == "cuda" else {}
        title = "Training step, ms" if "step" in times[OURS] else "Inference, ms"
        return Result(self.name, title, times, extras=extras)


WORKLOADS = [
    ModelWorkload("model-unet3d-patch-cl", _unet_on_one_patch, True),
    ModelWorkload("model-unet3d-patch", _unet_on_one_patch, False),
    ModelWorkload("model-vae-decoder-cl", _vae_decoder, True),
    ModelWorkload("model-vae-decoder", _vae_decoder, False),
    ModelWorkload("model-unet3d-cl", _unet, True),
    ModelWorkload("model-unet3d", _unet, False),
    ModelWorkload("model-dynunet-cl", _dynunet, True),
    ModelWorkload("model-dynunet", _dynunet, False),
    ModelWorkload("model-resnet50-cl", _resnet, True),
    ModelWorkload("model-efficientnet-b0-cl", _efficientnet, True),
]
