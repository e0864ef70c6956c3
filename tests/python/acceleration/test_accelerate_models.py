"""Real model families: the same results, and the fusions counted."""

import copy

import pytest
import torch
import torchvision
from torch import nn

import ridgeline
from model_checks import absorbed_biases, assert_same_results, count_fused, fusions, twins


def images(device, *shape):
    return torch.randn(shape, dtype=torch.float64, device=device)


@pytest.mark.parametrize("memory_format", [None, torch.channels_last])
def test_torchvision_resnet50(device, memory_format):
    model = torchvision.models.resnet50(num_classes=10)
    plain, fast = twins(model, device, memory_format=memory_format)
    with torch.no_grad():  # keeps evaluation, with barely trained statistics, from exploding
        for name, parameter in (*plain.named_parameters(), *fast.named_parameters()):
            parameter.mul_(0.1 if "bn3" in name else 1)
    assert_same_results(plain, fast, images(device, 3, 3, 64, 64))
    assert count_fused(fast) == (49, 53)
    assert fusions(fast)["layer2.0.bn3"] == "add and relu"
    if device == "cpu":  # the GPU's float64 convolutions have no channels-last form
        assert ("channels-last" in ridgeline.explain(fast)) == (memory_format is not None)


def test_pretrained_resnet18_gives_the_same_logits(device):
    timm = pytest.importorskip("timm")
    plain = timm.create_model("resnet18.a1_in1k", pretrained=True).to(device).eval()
    fast = ridgeline.accelerate(copy.deepcopy(plain), memory_format=torch.channels_last)
    x = nn.functional.interpolate(torch.randn(4, 3, 14, 14, device=device), 224, mode="bicubic")
    with torch.inference_mode():
        found = fast(x)
    expected = plain.double()(x.double())
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-4)
    assert count_fused(fast) == (17, 20)


@pytest.mark.parametrize(("res_block", "expected"), [(False, (10, 10)), (True, (10, 13))])
def test_monai_dynunet(device, res_block, expected):
    nets = pytest.importorskip("monai.networks.nets")
    model = nets.DynUNet(3, 2, 3, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 12], res_block=res_block)
    plain, fast = twins(model, device)
    assert_same_results(plain, fast, images(device, 2, 2, 8, 8, 8))
    assert count_fused(fast) == expected


def test_monai_keeps_its_metadata():
    monai = pytest.importorskip("monai")
    block = monai.networks.blocks.UnetResBlock(2, 4, 4, 3, 1, "instance")
    plain, fast = twins(block)
    x = monai.data.MetaTensor(images("cpu", 2, 4, 6, 6), meta={"patient": 7})
    found = fast(x)
    assert found.meta["patient"] == 7
    torch.testing.assert_close(found.as_tensor(), plain(x).as_tensor())
    assert fusions(fast)["norm2"] == "add and leaky_relu"


@pytest.mark.parametrize("name", ["PlainConvUNet", "ResidualEncoderUNet"])
def test_nnunet(device, name):
    unet = pytest.importorskip("dynamic_network_architectures.architectures.unet")
    model = getattr(unet, name)(
        *(2, 3, (4, 8, 12), nn.Conv3d, 3, (1, 2, 2), 2, 3, (2, 2)),
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        deep_supervision=True,
    )
    plain, fast = twins(model, device)
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert_same_results(plain, fast, images(device, 2, 2, 8, 8, 8))
    found = fusions(fast)
    unfused = [name for name, fusion in found.items() if fusion is None]
    assert all(".skip." in name for name in unfused)
    residuals = list(found.values()).count("add and leaky_relu")
    assert (len(unfused), residuals) == ((0, 0) if name == "PlainConvUNet" else (2, 6))


@pytest.mark.parametrize(
    ("embedding", "fused"), [("default", "silu"), ("scale_shift", "modulation and silu")]
)
def test_diffusers_resnet_block(device, embedding, fused):
    resnet = pytest.importorskip("diffusers.models.resnet")
    sizes = {"in_channels": 8, "out_channels": 16, "temb_channels": 6, "groups": 4}
    plain, fast = twins(resnet.ResnetBlock2D(**sizes, time_embedding_norm=embedding), device)
    assert_same_results(plain, fast, images(device, 2, 8, 5, 5), images(device, 2, 6))
    assert fusions(fast) == {"norm1": "silu", "norm2": fused}
    # The other mode calls torch.chunk between the convolution and the norm.
    assert absorbed_biases(fast) == ["norm2"] * (embedding == "default")
    assert ("and an embedding" in ridgeline.explain(fast)) == (embedding == "default")
