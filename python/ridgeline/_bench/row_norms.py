"""One layer or RMS norm, at shapes from real models."""

import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import ridgeline.functional
from ridgeline._bench import timing
from ridgeline._bench.result import COMPILED, EAGER, OURS, Result

LIGER = "Liger"
EPS = 1e-5

Norm = Callable[[list[Tensor], list[Tensor]], tuple[Tensor, ...]]
"""From the input and any add, and the parameters, to the output and any sum."""


@dataclasses.dataclass(frozen=True)
class RowWorkload:
    name: str
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    add: bool = False
    channels: str | None = None
    """Where they are in memory, "first" or "last", if the norm goes across them."""
    activation: str | None = None

    @property
    def width(self) -> int:
        return self.shape[1]

    def tensor(self, device: torch.device) -> Tensor:
        axes = list(range(len(self.shape)))
        order = [0, *axes[2:], 1] if self.channels == "last" else axes
        tensor = torch.empty_permuted(self.shape, order, dtype=self.dtype, device=device)
        tensor.permute(order).normal_()
        return tensor

    def operands(self, device: torch.device) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The inputs, the parameters, and the outputs' gradients."""
        inputs = [self.tensor(device).requires_grad_() for _ in range(1 + self.add)]
        like = {"dtype": self.dtype, "device": device, "requires_grad": True}
        count = 2 if self.op == "layer" else 1
        parameters = [torch.randn(self.width, **like) for _ in range(count)]  # type: ignore[call-overload]
        return inputs, parameters, [self.tensor(device) for _ in inputs]

    def ours(self, inputs: list[Tensor], parameters: list[Tensor]) -> tuple[Tensor, ...]:
        norm = getattr(ridgeline.functional, f"{self.op}_norm")
        fusions = {"add": inputs[-1], "return_sum": True} if self.add else {}
        result = norm(
            inputs[0], self.width, *parameters, EPS, dim=1, activation=self.activation, **fusions
        )
        return result if self.add else (result,)

    def _around(self, norm: Callable[..., Tensor]) -> Norm:
        """With separate ops for all that a norm of the last axis leaves."""

        def run(inputs: list[Tensor], parameters: list[Tensor]) -> tuple[Tensor, ...]:
            total = inputs[0] + inputs[1] if self.add else inputs[0]
            if self.channels:
                output = norm(total.movedim(1, -1), *parameters).movedim(-1, 1)
            else:
                output = norm(total, *parameters)
            output = getattr(functional, self.activation)(output) if self.activation else output
            return (output, total) if self.add else (output,)

        return run

    def eager(self) -> Norm:
        norm = getattr(functional, f"{self.op}_norm")
        return self._around(lambda x, *parameters: norm(x, (self.width,), *parameters, EPS))

    def liger(self) -> Norm:
        from liger_kernel.transformers import functional as liger

        if self.op == "rms" and self.add:
            fused = liger.liger_fused_add_rms_norm
            return lambda inputs, weights: fused(*inputs, *weights, EPS, in_place=False)
        if self.op == "rms":
            return self._around(lambda *given: liger.liger_rms_norm(*given, EPS, in_place=False))
        return self._around(lambda *given: liger.liger_layer_norm(*given, EPS))

    def _has_liger(self, device: torch.device) -> bool:
        installed = importlib.util.find_spec("liger_kernel") is not None
        return installed and device.type == "cuda" and self.channels is None

    def compile_peer(self, device: torch.device) -> None:
        _step(timing.compiled(self.eager()), *self.operands(device))
        if self._has_liger(device):
            _step(self.liger(), *self.operands(device))

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        torch.manual_seed(0)
        copies = timing.copies_to_rotate(self.shape, self.dtype)
        rotation = [self.operands(device) for _ in range(copies)]
        norms: dict[str, Norm] = {OURS: self.ours, EAGER: self.eager()}
        if with_compile:
            norms[COMPILED] = timing.compiled(self.eager())
        if self._has_liger(device):
            norms[LIGER] = self.liger()
        wide = [[t.detach().float().requires_grad_() for t in part] for part in rotation[0]]
        pairs = zip(_step(self.ours, *rotation[0]), _step(self.eager(), *wide), strict=True)
        timing.check_close(self.name, pairs)

        phases = {"forward": _forward, "step": _step}
        times, stream = timing.time_phases(norms, phases, _stream_over, rotation, device)
        setup = dataclasses.asdict(self) | {"dtype": timing.dtype_name(self.dtype)}
        by_peer = device.type == "cpu"
        return Result(
            self.name, "Layer and RMS norm, µs", times, stream, by_peer=by_peer, setup=setup
        )


def _stream_over(inputs: list[Tensor], *_: Any) -> object:
    return -inputs[0].detach()


def _forward(norm: Norm, inputs: list[Tensor], parameters: list[Tensor], _: Any) -> object:
    return [output.detach() for output in norm(inputs, parameters)]


def _step(
    norm: Norm, inputs: list[Tensor], parameters: list[Tensor], grads: list[Tensor]
) -> list[Tensor]:
    outputs = norm(inputs, parameters)
    gradients = torch.autograd.grad(outputs, [*inputs, *parameters], grads)
    return [*(output.detach() for output in outputs), *gradients]


_F16, _BF16, _F32 = torch.float16, torch.bfloat16, torch.float32
# fmt: off
WORKLOADS = [RowWorkload(*row) for row in (
    ("ln-vit-b",          "layer", (50432, 768),  _BF16),
    ("ln-vit-b-add",      "layer", (50432, 768),  _F32,  True),
    ("ln-convnext-96",    "layer", (802816, 96),  _BF16),
    ("ln-swin-384",       "layer", (50176, 384),  _F16),
    ("ln-whisper",        "layer", (24000, 1280), _F16,  True),
    ("ln-flux",           "layer", (4608, 3072),  _BF16),
    ("rms-llama-8b",      "rms",   (16384, 4096), _BF16),
    ("rms-llama-8b-add",  "rms",   (16384, 4096), _BF16, True),
    ("rms-qwen-1024",     "rms",   (8192, 1024),  _BF16),
    ("rms-qk-128",        "rms",   (524288, 128), _BF16),
    ("rms-wide",          "rms",   (4096, 16384), _BF16),
    ("rms-decode",        "rms",   (16, 4096),    _BF16, True),
    ("rms-wan-vae",       "rms",   (1, 96, 4, 480, 832), _BF16, False, "first", "silu"),
    ("rms-wan-vae-cl",    "rms",   (1, 96, 4, 480, 832), _BF16, False, "last",  "silu"),
    ("ln-channels-96",    "layer", (128, 96, 56, 56),    _BF16, False, "first", "silu"),
    ("ln-channels-96-cl", "layer", (128, 96, 56, 56),    _BF16, False, "last",  "silu"),
)]
# fmt: on


def workloads(device: torch.device) -> list[RowWorkload]:
    """On the CPU, each in both dtypes. One of few rows keeps its size."""
    if device.type == "cuda":
        return WORKLOADS
    return [
        dataclasses.replace(
            each,
            name=f"{each.name}-{timing.SHORT_NAMES[dtype]}",
            shape=each.shape if "decode" in each.name else timing.sized_for_cpu(each.shape, 1),
            dtype=dtype,
        )
        for each in WORKLOADS
        for dtype in timing.CPU_DTYPES
    ]
