"""Models of layer, RMS and frozen batch norms, with random weights: at full size and batch 1."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ridgeline._accelerate import accelerate
from ridgeline._bench import timing
from ridgeline._bench.result import COMPILED, EAGER, OURS, Result

BOTH = "ridgeline, compiled"
_WARM_UP, _STEPS_A_ROUND = 2, 5

Setup = tuple[nn.Module, dict[str, Any]]
"""A model, and its arguments by name."""


def _timm(name: str, channels_last: bool, full: bool) -> Setup:
    import timm

    layout = torch.channels_last if channels_last else torch.contiguous_format
    images = torch.randn(128 if full else 1, 3, 224, 224).to(memory_format=layout)
    return timm.create_model(name).to(memory_format=layout), {"x": images}


def _frozen_resnet(full: bool) -> Setup:
    import torchvision

    model = torchvision.models.resnet50(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    images = torch.randn((8, 3, 800, 800) if full else (1, 3, 224, 224))
    layout = torch.channels_last
    return model.to(memory_format=layout), {"x": images.to(memory_format=layout)}


_LANGUAGE_MODELS = {
    "Llama": (2048, 8192, 32, 64),  # Llama-3.2-1B
    "Qwen3": (1024, 3072, 16, 128),  # Qwen3-0.6B
}


def _language_model(name: str, tokens: int, full: bool) -> Setup:
    """Eight layers, and no head."""
    import transformers

    width, inner, heads, head_width = _LANGUAGE_MODELS[name]
    config = getattr(transformers, f"{name}Config")(
        vocab_size=1024,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=8,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=head_width,
        use_cache=False,
    )
    ids = torch.randint(1024, (4, 2048) if full else (1, tokens))
    return getattr(transformers, f"{name}Model")(config).bfloat16(), {"input_ids": ids}


def _flux(full: bool) -> Setup:
    from diffusers import FluxTransformer2DModel

    image, text = (4096, 512) if full else (256, 32)
    shapes = {
        "hidden_states": (1, image, 64),
        "encoder_hidden_states": (1, text, 4096),
        "pooled_projections": (1, 768),
        "timestep": (1,),
        "img_ids": (image, 3),
        "txt_ids": (text, 3),
    }
    model = FluxTransformer2DModel(num_layers=2, num_single_layers=4).bfloat16()
    return model, {name: torch.rand(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}


class _Decoding(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, latent: Tensor) -> Tensor:
        return self.vae.decode(latent).sample


def _wan_decoder(channels_last: bool, full: bool) -> Setup:
    from diffusers import AutoencoderKLWan

    model = _Decoding(AutoencoderKLWan()).bfloat16()
    latent = torch.randn((1, 16, 3, 60, 104) if full else (1, 16, 1, 8, 8), dtype=torch.bfloat16)
    for layer in model.modules() if channels_last else ():
        if isinstance(layer, (nn.Conv2d, nn.Conv3d)):
            is_3d = isinstance(layer, nn.Conv3d)
            layer.to(memory_format=torch.channels_last_3d if is_3d else torch.channels_last)  # type: ignore[call-overload]
    return model, {"latent": latent}


def _repeat(run: Callable[[], None], count: int) -> None:
    for _ in range(count):
        run()


@dataclasses.dataclass(frozen=True)
class ModernWorkload:
    name: str
    build: Callable[[bool], Setup]
    trains: bool
    compiles: bool = True
    full: bool = True
    """Otherwise it has one small sample, and the host sets the pace."""

    def _run(self, model: nn.Module, arguments: dict[str, Any], device: torch.device) -> None:
        """Forward and backward, or inference. A float32 model runs under bfloat16 autocast."""
        mixed = device.type == "cuda" and next(model.parameters()).dtype == torch.float32
        with (
            torch.set_grad_enabled(self.trains),
            torch.autocast(device.type, torch.bfloat16, mixed),
        ):
            output = tree_leaves(model(**arguments))[0]
        if self.trains:
            output.backward(output.detach())
            model.zero_grad()

    def _rivals(self, names: list[str], device: torch.device) -> dict[str, Callable[[], None]]:
        torch.backends.cudnn.benchmark = self.full
        torch.manual_seed(0)
        torch.compiler.reset()
        with device:
            plain, arguments = self.build(self.full)
        rivals: dict[str, Callable[[], None]] = {}
        for name in names:
            model = copy.deepcopy(plain).train(self.trains)
            if name in (OURS, BOTH):
                accelerate(model)
            if name in (COMPILED, BOTH):
                model.compile(dynamic=False)
            rivals[name] = functools.partial(self._run, model, arguments, device)
        return rivals

    def compile_peer(self, device: torch.device) -> None:
        if self.compiles:
            self._rivals([COMPILED], device)[COMPILED]()

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        timing.release_memory(device)
        rivals = self._rivals(
            [OURS, EAGER, *[COMPILED, BOTH] * (with_compile and self.compiles)], device
        )
        peaks = {}
        for name, run in rivals.items():
            for _ in range(_WARM_UP):
                run()
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
                run()
                peaks[name] = (
                    torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
                ) / 1e6
        # As in a training loop, the host may run ahead of the GPU for a few steps.
        steps = _STEPS_A_ROUND if self.full else 1
        rounds = {name: functools.partial(_repeat, run, steps) for name, run in rivals.items()}
        seconds = timing.seconds_in_turns(
            rounds, 3 if self.full else 10, device, 1 if self.full else 3
        )
        phase = "step" if self.trains else "inference"
        times = {name: {phase: each / steps * 1e3} for name, each in seconds.items()}
        ratios = {"speed-up over eager": seconds[EAGER] / seconds[OURS]}
        title = f"Models of layer, RMS and frozen norms{'' if self.full else ', at batch 1'}, ms"
        extras = {"peak MB": peaks} if peaks else {}
        return Result(self.name, title, times, extras=extras, ratios=ratios)


_partial = functools.partial
_FULL = [
    ModernWorkload("modern-timm-vit-b", _partial(_timm, "vit_base_patch16_224", False), True),
    ModernWorkload("modern-timm-convnext-t", _partial(_timm, "convnext_tiny", True), True),
    ModernWorkload(
        "modern-timm-swin-t", _partial(_timm, "swin_tiny_patch4_window7_224", False), True
    ),
    ModernWorkload("modern-torchvision-frozen-resnet50", _frozen_resnet, True),
    ModernWorkload("modern-transformers-llama", _partial(_language_model, "Llama", 128), True),
    ModernWorkload("modern-transformers-qwen3", _partial(_language_model, "Qwen3", 128), True),
    ModernWorkload("modern-diffusers-flux", _flux, False),
    ModernWorkload("modern-diffusers-wan-decoder", _partial(_wan_decoder, False), False, False),
    ModernWorkload("modern-diffusers-wan-decoder-cl", _partial(_wan_decoder, True), False, False),
]
_ONE_TOKEN = ModernWorkload(
    "modern-transformers-qwen3-token", _partial(_language_model, "Qwen3", 1), False, full=False
)


def workloads(device: torch.device) -> list[ModernWorkload]:
    """The CPU takes only the small ones."""
    small = [
        dataclasses.replace(
            each, name=f"{each.name}-1{suffix}", trains=trains, compiles=False, full=False
        )
        for each in _FULL
        for suffix, trains in (("", False), ("-step", True))[: 1 + each.trains]
    ]
    return [*small, _ONE_TOKEN, *(_FULL if device.type == "cuda" else ())]
