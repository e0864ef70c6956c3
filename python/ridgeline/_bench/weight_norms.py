"""Weight norm: single weights from real models, and what it adds to a vocoder."""

import copy
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import ridgeline.nn
from ridgeline import functional
from ridgeline._accelerate import accelerate
from ridgeline._bench import timing
from ridgeline._bench.result import COMPILED, EAGER, OURS, Result, Workload

Op = Callable[[Tensor, Tensor, int], Tensor]


def _torch_weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return torch._weight_norm(v, g, dim)


@dataclasses.dataclass(frozen=True)
class WeightWorkload:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: int

    def on_cpu(self, dtype: torch.dtype) -> "WeightWorkload":
        shape = timing.sized_for_cpu(self.shape, kept=self.dim)
        return WeightWorkload(f"{self.name}-{timing.SHORT_NAMES[dtype]}", shape, dtype, self.dim)

    def operands(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        v, grad = (torch.randn(self.shape, dtype=self.dtype, device=device) for _ in range(2))
        kept = [size if axis == self.dim else 1 for axis, size in enumerate(self.shape)]
        g = torch.rand(kept, dtype=self.dtype, device=device) + 1
        return v.requires_grad_(), g.requires_grad_(), grad

    def forward(self, op: Op, v: Tensor, g: Tensor, grad: Tensor) -> Tensor:
        return op(v, g, self.dim).detach()

    def step(self, op: Op, v: Tensor, g: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        weight = op(v, g, self.dim)
        return weight.detach(), *torch.autograd.grad(weight, (v, g), grad)

    def compile_peer(self, device: torch.device) -> Any:
        op = timing.compiled(_torch_weight_norm)
        try:
            self.step(op, *self.operands(device))
        except RuntimeError as error:
            print(f"torch.compile fails on {self.name}: {str(error)[:200]}", file=sys.stderr)
            return None
        return op

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        torch.manual_seed(0)
        copies = timing.copies_to_rotate(self.shape, self.dtype)
        rotation = [self.operands(device) for _ in range(copies)]
        ops: dict[str, Op] = {OURS: functional.weight_norm, EAGER: _torch_weight_norm}
        if with_compile and (compiled := self.compile_peer(device)):
            ops[COMPILED] = compiled
        wide = [tensor.detach().float().requires_grad_() for tensor in rotation[0]]
        found, expected = self.step(ops[OURS], *rotation[0]), self.step(ops[EAGER], *wide)
        timing.check_close(self.name, zip(found, expected, strict=True))

        phases = {"forward": self.forward, "step": self.step}
        times, stream = timing.time_phases(ops, phases, lambda v, *_: -v.detach(), rotation, device)
        setup = dataclasses.asdict(self) | {"dtype": timing.dtype_name(self.dtype)}
        return Result(
            self.name, "Weight norm, µs", times, stream, by_peer=device.type == "cpu", setup=setup
        )


def _infer(model: nn.Module, optimiser: torch.optim.Optimizer, clip: Tensor) -> None:
    with torch.no_grad():
        model(clip)


def _train(model: nn.Module, optimiser: torch.optim.Optimizer, clip: Tensor) -> None:
    optimiser.zero_grad()
    model(clip).square().mean().backward()


@dataclasses.dataclass(frozen=True)
class VocoderWorkload:
    """A HiFi-GAN generator on one short clip, where launches are what weight norm costs."""

    name: str
    apply: Callable[[Any], Any]
    folded: bool = False

    def compile_peer(self, device: torch.device) -> None:
        """Compiled code has no launches to save."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

        torch.manual_seed(0)
        rates = {"upsample_rates": [8, 8, 2, 2], "upsample_kernel_sizes": [16, 16, 4, 4]}
        bare = SpeechT5HifiGan(SpeechT5HifiGanConfig(**rates)).to(device)
        models = {
            "without": bare,
            EAGER: self._normalised(bare),
            OURS: accelerate(self._normalised(bare)),
        }
        phases = {"inference": _infer, "training": _train}
        if self.folded:
            ridgeline.nn.fold_weight_norms(models[OURS])
            del phases["training"]

        clip = torch.randn(1, 32, 80, device=device)
        seconds: dict[tuple[str, str], float] = {}
        for label, phase in phases.items():
            work = {
                (name, label): functools.partial(
                    phase, model, torch.optim.SGD(model.parameters()), clip
                )
                for name, model in models.items()
            }
            seconds |= timing.seconds_in_turns(work, 6 if device.type == "cuda" else 1, device)
        times = {
            name: {label: seconds[name, label] * 1e3 for label in phases}
            for name in (OURS, EAGER, "without")
        }
        without = times.pop("without")
        return Result(self.name, "HiFi-GAN inference / training, ms", times, without=without)

    def _normalised(self, bare: nn.Module) -> nn.Module:
        model = copy.deepcopy(bare)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # the hook is deprecated, yet common
            for layer in list(model.modules()):
                if isinstance(layer, (nn.Conv1d, nn.ConvTranspose1d)):
                    self.apply(layer)
        return model


_WEIGHTS = [
    WeightWorkload("wn-vocoder", (256, 256, 11), torch.float32, 0),
    WeightWorkload("wn-period-disc", (1024, 1024, 5, 1), torch.float32, 0),
    WeightWorkload("wn-wav2vec2", (1024, 64, 128), torch.float32, 2),
    WeightWorkload("wn-large-first", (8192, 8192), torch.float16, 0),
    WeightWorkload("wn-large-last", (8192, 8192), torch.float16, 1),
]
_VOCODERS = [
    VocoderWorkload("wn-hifigan", nn.utils.parametrizations.weight_norm),
    VocoderWorkload("wn-hifigan-hook", nn.utils.weight_norm),
    VocoderWorkload("wn-hifigan-folded", nn.utils.parametrizations.weight_norm, folded=True),
]


def workloads(device: torch.device) -> list[Workload]:
    if device.type == "cuda":
        return [*_WEIGHTS, *_VOCODERS]
    return [*(w.on_cpu(dtype) for w in _WEIGHTS for dtype in timing.CPU_DTYPES), *_VOCODERS]
