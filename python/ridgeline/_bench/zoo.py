"""Architectures that people use, with random weights, and the time of each at batch 1."""

import copy
import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ridgeline._accelerate import accelerate
from ridgeline._bench import timing
from ridgeline._bench.result import EAGER, OURS, Result

TURNS, CALLS_A_TURN = 15, 3


@dataclasses.dataclass(frozen=True)
class Architecture:
    package: str
    title: str
    build: Callable[[Any], nn.Module]
    """From the imported package."""
    shape: tuple[int, ...] = (3, 224, 224)
    """Of one sample, at a usual size."""
    small_side: int = 64
    """Tests cut every axis to this length."""
    conditioning: Callable[[Tensor], tuple[Any, ...]] = lambda _: ()

    @property
    def name(self) -> str:
        return f"zoo-{self.package}-{self.title}"

    def model(self) -> nn.Module:
        return self.build(importlib.import_module(self.package))

    def compile_peer(self, device: torch.device) -> None:
        """The question is whether `accelerate` can make a model slower than it was."""

    def measure(self, device: torch.device, with_compile: bool) -> Result:
        torch.backends.cudnn.benchmark = False
        with device:
            eager = self.model()
        x = torch.randn(1, *self.shape, device=device)
        models = {OURS: accelerate(copy.deepcopy(eager)), EAGER: eager}
        times: dict[str, dict[str, float]] = {OURS: {}, EAGER: {}}
        for phase, run in (("inference", _infer), ("step", _step)):
            inputs = (x, *self.conditioning(x))
            work = {
                name: functools.partial(run, model.train(phase == "step"), inputs)
                for name, model in models.items()
            }
            for call in work.values():
                call()
            for name, seconds in timing.seconds_in_turns(work, TURNS, device, CALLS_A_TURN).items():
                times[name][phase] = seconds * 1e3
        ratios = {f"{p} speed-up": times[EAGER][p] / times[OURS][p] for p in times[OURS]}
        return Result(self.name, "At batch 1, ms", times, ratios=ratios, setup={"shape": x.shape})


def first_tensor(result: Any) -> Tensor:
    return next(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))


def _infer(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    with torch.inference_mode():
        model(*inputs)


def _step(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    model.zero_grad()
    first_tensor(model(*inputs)).sum().backward()


def _torchvision(name: str, **options: Any) -> Architecture:
    return Architecture("torchvision", name, lambda tv: tv.models.get_model(name, **options))


def _timm(name: str) -> Architecture:
    return Architecture("timm", name, lambda timm: timm.create_model(name))


def _monai(name: str, *arguments: Any, **options: Any) -> Architecture:
    def build(monai: Any) -> nn.Module:
        return getattr(monai.networks.nets, name)(*arguments, **options)

    return Architecture("monai", name, build, (1, 64, 64, 64), 16)


def _diffusers(name: str, conditioning: Any, **options: Any) -> Architecture:
    def build(diffusers: Any) -> nn.Module:
        return getattr(diffusers, name)(block_out_channels=(64, 128), **options)

    return Architecture("diffusers", name, build, (3, 32, 32), 8, conditioning)


def _transformers(
    name: str, shape: Any = (3, 224, 224), side: int = 64, **options: Any
) -> Architecture:
    def build(transformers: Any) -> nn.Module:
        config = getattr(transformers, f"{name}Config")(**options)
        return getattr(transformers, f"{name}Model")(config)

    return Architecture("transformers", name, build, shape, side)


def _vgg_features(torchvision: Any) -> nn.Module:
    """Without the classifier, which has no norm and most of the weights."""
    vgg = torchvision.models.vgg
    return vgg.make_layers(vgg.cfgs["A"], batch_norm=True)


_WIDTHS = (16, 32, 64, 128)
_TWO_STAGES: dict[str, Any] = {"hidden_sizes": [128, 256], "depths": [2, 2]}

ARCHITECTURES = [
    _torchvision("resnet18"),
    _torchvision("densenet121"),
    _torchvision("googlenet", aux_logits=False, init_weights=False),
    _torchvision("mobilenet_v2"),
    _torchvision("mobilenet_v3_small"),
    _torchvision("efficientnet_b0"),
    _torchvision("regnet_y_400mf"),
    _torchvision("shufflenet_v2_x0_5"),
    Architecture("torchvision", "vgg11_bn", _vgg_features, small_side=32),
    _timm("resnet10t"),
    _timm("efficientnet_b0"),
    _timm("efficientnet_b0_gn"),
    _timm("regnety_002"),
    _timm("mobilenetv3_small_100"),
    _timm("mobilevit_xxs"),
    _monai("UNet", 3, 1, 2, _WIDTHS, (2, 2, 2), num_res_units=2),
    _monai("DynUNet", 3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, _WIDTHS),
    _monai("SegResNet"),
    _monai("AttentionUnet", 3, 1, 2, _WIDTHS[:3], (2, 2)),
    _diffusers(
        "AutoencoderKL",
        lambda _: (),
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
    ),
    _diffusers(
        "UNet2DModel",
        lambda x: (x.new_full((len(x),), 500),),
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D"],
    ),
    _diffusers(
        "UNet2DConditionModel",
        lambda x: (x.new_full((len(x),), 500), torch.randn(len(x), 7, 32).to(x)),
        in_channels=3,
        cross_attention_dim=32,
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
    ),
    _transformers("ResNet", **_TWO_STAGES),
    _transformers("MobileNetV1", depth_multiplier=0.5),
    _transformers("Bit", **_TWO_STAGES),
    _transformers(
        "Wav2Vec2",
        (16000,),
        1000,
        hidden_size=192,
        intermediate_size=384,
        num_hidden_layers=1,
        apply_spec_augment=False,
        layerdrop=0.0,
    ),
]
