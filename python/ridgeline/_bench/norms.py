"""One norm and its activation, at shapes from real models."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import ridgeline.nn
from ridgeline._accelerate import accelerate
from ridgeline._bench import cudnn_graphs, timing
from ridgeline._bench.result import COMPILED, EAGER, OURS, Result

GROUPS = 32
_ACTIVATIONS = {"none": nn.Identity, "relu": nn.ReLU, "leaky_relu": nn.LeakyReLU, "silu": nn.SiLU}


class Block(nn.Module):
    def __init__(self, norm: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.norm(x)
        if residual is not None:
            x += residual
        return self.activation(x)


def make_norm(op: str, shape: tuple[int, ...], dtype: torch.dtype, layers: Any = nn) -> nn.Module:
    if op == "group":  # PyTorch's wants parameters of the input's dtype
        return layers.GroupNorm(GROUPS, shape[1], dtype=dtype)
    return getattr(layers, f"{op.title()}Norm{len(shape) - 2}d")(shape[1], affine=True)


@dataclasses.dataclass(frozen=True)
class NormWorkload:
    name: str
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str
    activation: str
    mode: str = "training"  # or residual, running_statistics, inference
    table: str = "Norm and activation"

    @property
    def trains(self) -> bool:
        return self.mode in ("training", "residual")

    def on_cpu(self, dtype: torch.dtype, layout: str) -> "NormWorkload":
        stem = self.name.replace("-cl", "")
        name = f"{stem}{'-cl' if layout == 'last' else ''}-{timing.SHORT_NAMES[dtype]}"
        shape = timing.sized_for_cpu(self.shape, kept=1)
        return dataclasses.replace(self, name=name, shape=shape, dtype=dtype, layout=layout)

    def tensor(self, device: torch.device) -> Tensor:
        axes = list(range(len(self.shape)))
        order = {"first": axes, "last": [0, *axes[2:], 1], "chwn": [*axes[1:], 0]}[self.layout]
        tensor = torch.empty_permuted(self.shape, order, dtype=self.dtype, device=device)
        tensor.permute(order).normal_()  # several times faster in memory's order
        return tensor

    def block(self, device: torch.device, layers: Any = nn) -> nn.Module:
        block = Block(
            make_norm(self.op, self.shape, self.dtype, layers), _ACTIVATIONS[self.activation]()
        )
        return block.to(device).train(self.trains)

    def operands(self, device: torch.device) -> tuple[list[Tensor], Tensor]:
        count = 2 if self.mode == "residual" else 1
        inputs = [self.tensor(device).requires_grad_(self.trains) for _ in range(count)]
        return inputs, self.tensor(device)

    def rotation(self, device: torch.device) -> list[tuple[list[Tensor], Tensor]]:
        copies = timing.copies_to_rotate(self.shape, self.dtype)
        return [self.operands(device) for _ in range(copies)]

    def phases(self) -> dict[str, Callable[[nn.Module, list[Tensor], Tensor], object]]:
        return {"forward": _forward, "step": _step} if self.trains else {"forward": _infer}

    def compile_peer(self, device: torch.device) -> None:
        block = timing.compiled(self.block(device))
        for phase in self.phases().values():
            phase(block, *self.operands(device))

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        torch.manual_seed(0)
        rotation = self.rotation(device)
        eager = self.block(device)
        blocks = {OURS: accelerate(self.block(device, ridgeline.nn)), EAGER: eager}
        if with_compile:
            blocks[COMPILED] = timing.compiled(copy.deepcopy(eager))
        self._check(blocks[OURS], eager, *rotation[0])

        times, stream = timing.time_phases(blocks, self.phases(), stream_over, rotation, device)
        if self._has_cudnn(device):
            pairs = [(inputs[0], grad) for inputs, grad in rotation]
            if found := cudnn_graphs.microseconds(self.op, self.activation != "none", pairs):
                times[cudnn_graphs.CUDNN] = found
        table = self.table if self.mode == "training" else "Other modes"
        setup = dataclasses.asdict(self) | {"dtype": timing.dtype_name(self.dtype)}
        return Result(
            self.name, f"{table}, µs", times, stream, by_peer=device.type == "cpu", setup=setup
        )

    def _has_cudnn(self, device: torch.device) -> bool:
        served = self.op != "group" and self.layout == "last" and self.mode == "training"
        return served and device.type == "cuda" and cudnn_graphs.is_installed()

    def _check(self, ours: nn.Module, eager: nn.Module, inputs: list[Tensor], grad: Tensor) -> None:
        exact = copy.deepcopy(eager).float()
        wide = [input.detach().float().requires_grad_(self.trains) for input in inputs]
        pairs = [(ours(*inputs), exact(*wide))]
        if self.trains:
            pairs += zip(_step(ours, inputs, grad), _step(exact, wide, grad.float()), strict=True)
        timing.check_close(self.name, pairs)


def stream_over(inputs: list[Tensor], grad: Tensor) -> object:
    return -inputs[0].detach()


def _forward(block: nn.Module, inputs: list[Tensor], grad: Tensor) -> object:
    return block(*inputs).detach()


def _infer(block: nn.Module, inputs: list[Tensor], grad: Tensor) -> object:
    with torch.no_grad():
        return block(*inputs)


def _step(block: nn.Module, inputs: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    output = block(*inputs)
    return output.detach(), *torch.autograd.grad(output, [*inputs, *block.parameters()], grad)


_F16, _BF16, _F32 = torch.float16, torch.bfloat16, torch.float32
# fmt: off
WORKLOADS = [NormWorkload(*row) for row in (
    ("in-unet3d-128",     "instance", (2, 32, 128, 128, 128), _F16,  "first", "leaky_relu"),
    ("in-unet3d-128-cl",  "instance", (2, 32, 128, 128, 128), _F16,  "last",  "leaky_relu"),
    ("in-unet3d-64",      "instance", (2, 64, 64, 64, 64),    _F16,  "first", "leaky_relu"),
    ("in-unet3d-64-cl",   "instance", (2, 64, 64, 64, 64),    _F16,  "last",  "leaky_relu"),
    ("in-unet3d-32-cl",   "instance", (2, 128, 32, 32, 32),   _F16,  "last",  "leaky_relu"),
    ("in-unet3d-8-cl",    "instance", (2, 320, 8, 8, 8),      _F16,  "last",  "leaky_relu"),
    ("in-cyclegan",       "instance", (8, 256, 64, 64),       _F32,  "first", "relu"),
    ("in-speech-odd",     "instance", (8, 128, 24001),        _F32,  "first", "none"),
    ("bn-resnet-stem-cl", "batch",    (256, 64, 112, 112),    _BF16, "last",  "relu"),
    ("bn-resnet-28-cl",   "batch",    (256, 128, 28, 28),     _F16,  "last",  "relu"),
    ("bn-resnet-14-cl",   "batch",    (256, 256, 14, 14),     _BF16, "last",  "relu"),
    ("bn-resnet-7-cl",    "batch",    (256, 2048, 7, 7),      _F16,  "last",  "none"),
    ("bn-resnet-56",      "batch",    (64, 256, 56, 56),      _F32,  "first", "relu"),
    ("bn-chwn",           "batch",    (64, 256, 56, 56),      _F32,  "chwn",  "none"),
    ("gn-vae-1024-cl",    "group",    (1, 128, 1024, 1024),   _BF16, "last",  "silu"),
    ("gn-vae-256",        "group",    (4, 512, 256, 256),     _BF16, "first", "silu"),
    ("gn-unet-64-cl",     "group",    (16, 320, 64, 64),      _F16,  "last",  "silu"),
    ("bn-resnet-56-cl-residual", "batch",    (256, 256, 56, 56),     _F16, "last", "relu",
     "residual"),
    ("bn-resnet-28-cl-eval",     "batch",    (256, 128, 28, 28),     _F16, "last", "relu",
     "running_statistics"),
    ("in-unet3d-one-patch-cl",   "instance", (1, 32, 128, 128, 128), _F16, "last", "leaky_relu",
     "inference"),
)]
# Around the sizes that only just fit on the chip, with other widths and dtypes.
NEIGHBOURS = [dataclasses.replace(NormWorkload(*row), table="Mid-sized tensors") for row in (
    ("mid-bn-64",      "batch",    (128, 64, 56, 56),  _BF16, "last", "relu"),
    ("mid-bn-96",      "batch",    (192, 96, 32, 32),  _F16,  "last", "relu"),
    ("mid-bn-200",     "batch",    (160, 200, 30, 30), _BF16, "last", "relu"),
    ("mid-bn-384",     "batch",    (48, 384, 24, 24),  _F16,  "last", "relu"),
    ("mid-bn-1024",    "batch",    (192, 1024, 14, 14), _F16, "last", "none"),
    ("mid-bn-float32", "batch",    (96, 128, 32, 32),  _F32,  "last", "relu"),
    ("mid-in-48",      "instance", (4, 48, 48, 48, 48), _F16, "last", "leaky_relu"),
    ("mid-in-256",     "instance", (8, 256, 112, 112), _BF16, "last", "relu"),
)]
# fmt: on


def workloads(device: torch.device) -> list[NormWorkload]:
    """On the CPU, each in both dtypes, and the plain training steps in both usual layouts."""
    if device.type == "cuda":
        return WORKLOADS + NEIGHBOURS
    variants = {
        (variant := workload.on_cpu(dtype, layout)).name: variant
        for workload in WORKLOADS
        for layout in (
            ("first", "last")
            if workload.mode == "training" and workload.layout != "chwn"
            else (workload.layout,)
        )
        for dtype in timing.CPU_DTYPES
    }
    return list(variants.values())
