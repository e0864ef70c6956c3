"""A norm with a mask, beside the same norm without one."""

import dataclasses
import functools

import torch

import ridgeline.nn
from ridgeline._bench import norms, timing
from ridgeline._bench.result import OURS, Result

UNMASKED = "unmasked"


@dataclasses.dataclass(frozen=True)
class MaskedWorkload:
    norm: norms.NormWorkload

    @property
    def name(self) -> str:
        return f"masked-{self.norm.name}"

    def compile_peer(self, device: torch.device) -> None:
        """PyTorch has no masked norm."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        torch.manual_seed(0)
        norm = self.norm
        layer = norms.make_norm(norm.op, norm.shape, norm.dtype, ridgeline.nn).to(device)
        layer.activation = None if norm.activation == "none" else norm.activation  # type: ignore[assignment]
        masked = _Masked(layer, self._mask(device))
        times, stream = timing.time_phases(
            {OURS: masked, UNMASKED: layer},
            norm.phases(),
            norms.stream_over,
            norm.rotation(device),
            device,
        )
        ratios = {"masked / unmasked": times[OURS]["step"] / times[UNMASKED]["step"]}
        return Result(self.name, "With a mask, µs", times, stream, ratios=ratios)

    def _mask(self, device: torch.device) -> torch.Tensor:
        """Each sample ends somewhere in the last half of its last axis."""
        samples, _, *spatial = self.norm.shape
        lengths = torch.randint(
            spatial[-1] // 2, spatial[-1] + 1, (samples, 1, *[1] * len(spatial))
        )
        mask = torch.arange(spatial[-1]) < lengths
        return mask.expand(samples, 1, *spatial).contiguous().to(device)


class _Masked(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, mask: torch.Tensor) -> None:
        super().__init__()
        self.layer = layer
        self.forward = functools.partial(layer, mask=mask)


_NAMES = (
    "in-speech-odd",
    "in-unet3d-64",
    "in-unet3d-64-cl",
    "bn-resnet-28-cl",
    "bn-resnet-stem-cl",
    "gn-unet-64-cl",
)
_SPEECH = [
    norms.NormWorkload("bn-conformer", "batch", (64, 512, 499), torch.bfloat16, "first", "silu"),
    norms.NormWorkload("gn-speech", "group", (16, 512, 8000), torch.float16, "first", "silu"),
]


def workloads(device: torch.device) -> list[MaskedWorkload]:
    chosen = [*(each for each in norms.WORKLOADS if each.name in _NAMES), *_SPEECH]
    if device.type != "cuda":
        chosen = [each.on_cpu(torch.float32, each.layout) for each in chosen]
    return [MaskedWorkload(each) for each in chosen]
