"""Host time per layer: wall time in a chain of layers, on tensors too small to matter."""

import copy
import dataclasses
import functools

import torch
from torch import Tensor, nn

from ridgeline._accelerate import accelerate
from ridgeline._bench import timing
from ridgeline._bench.norms import make_norm
from ridgeline._bench.result import EAGER, OURS, Result

_LAYERS, _TURNS = 20, 10
_SHAPE = (4, 64, 8, 8)


def _step(model: nn.Module, leaves: list[Tensor], grad: Tensor) -> None:
    torch.autograd.grad(model(leaves[0]), leaves, grad)


@dataclasses.dataclass(frozen=True)
class HostWorkload:
    name: str
    op: str
    memory_format: torch.memory_format

    def compile_peer(self, device: torch.device) -> None:
        """Compiled code has no host time per layer."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        pairs = [(make_norm(self.op, _SHAPE, torch.float32), nn.ReLU()) for _ in range(_LAYERS)]
        eager = nn.Sequential(*(layer for pair in pairs for layer in pair)).to(device)
        x = torch.randn(_SHAPE, device=device).to(memory_format=self.memory_format).requires_grad_()
        work = {
            (name, phase): call
            for name, model in ((OURS, accelerate(copy.deepcopy(eager))), (EAGER, eager))
            for phase, call in (
                ("forward", functools.partial(model, x)),
                ("step", functools.partial(_step, model, [x, *model.parameters()], x.detach())),
            )
        }
        times: dict[str, dict[str, float]] = {OURS: {}, EAGER: {}}
        for (name, phase), seconds in timing.seconds_in_turns(work, _TURNS, device).items():
            times[name][phase] = seconds / _LAYERS * 1e6
        return Result(self.name, "Host time per layer, µs", times, setup={"shape": _SHAPE})


WORKLOADS = [
    HostWorkload(f"host-{op[0]}n{suffix}", op, memory_format)
    for op in ("instance", "batch", "group")
    for suffix, memory_format in (("", torch.contiguous_format), ("-cl", torch.channels_last))
]
