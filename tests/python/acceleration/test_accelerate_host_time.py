"""Host time follows the number of Python frames, which a test can count exactly."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FrozenBatchNorm2d

import ridgeline


def frames(work):
    names = []
    work()
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        with torch.autograd.set_multithreading_enabled(False):
            work()
    finally:
        sys.setprofile(None)
    return len(names)


def frames_per_unit(unit, device, step=True):
    """The frames that these layers add to a model."""

    def count(units):
        model = nn.Sequential(*(layer for _ in range(units) for layer in unit())).to(device)
        ridgeline.accelerate(model).train(step)
        x = torch.randn(2, 16, 4, 4, device=device, requires_grad=step)
        with torch.set_grad_enabled(step):
            return frames(lambda: model(x).sum().backward() if step else model(x))

    return count(3) - count(2)


@pytest.mark.parametrize("step", [True, False])
@pytest.mark.parametrize(
    "norm",
    [lambda: nn.BatchNorm2d(16), lambda: nn.InstanceNorm2d(16), lambda: nn.GroupNorm(4, 16)],
    ids=["batch", "instance", "group"],
)
def test_a_fused_layer_enters_no_python_frame(device, norm, step):
    assert frames_per_unit(lambda: [norm(), nn.ReLU()], device, step) == 0


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("step", [True, False])
def test_a_layer_norm_enters_no_python_frame(device, step):
    assert frames_per_unit(lambda: [nn.LayerNorm(4)], device, step) == 0


def test_a_frozen_norm_enters_no_python_frame(device):
    assert frames_per_unit(lambda: [FrozenBatchNorm2d(16)], device) == 0


@pytest.mark.gpu
def test_a_small_layer_norm_on_a_gpu_is_left_to_pytorch():
    model = ridgeline.accelerate(nn.Sequential(nn.LayerNorm(1024), nn.SiLU()).cuda())
    nodes = [model(torch.randn(rows, 1024, device="cuda")).grad_fn for rows in (4095, 4096)]
    assert ["RowNorm" in type(node).__name__ for node in nodes] == [False, True]
    assert "on a GPU, from 4,194,304 elements on" in ridgeline.explain(model)


@pytest.mark.parametrize("block", [lambda: BasicBlock(16, 16), lambda: Bottleneck(16, 4)])
def test_a_residual_block_enters_its_forward_and_its_convolutions(device, block):
    convolutions = sum(isinstance(module, nn.Conv2d) for module in block().modules())
    assert frames_per_unit(lambda: [block()], device) <= 5 + convolutions


AUDITED = """
import sys, torch, torchvision, ridgeline
model, x, events = ridgeline.accelerate(torchvision.models.resnet18()), torch.ones(2, 3, 32, 32), []
model(x)
sys.addaudithook(lambda event, arguments: events.append(event))
model(x)
print(len(events))
"""


def test_guards_call_no_audit_hook():
    """Such a hook is a frame that `setprofile` does not show. It cannot be removed."""
    assert subprocess.check_output([sys.executable, "-c", AUDITED], text=True) == "0\n"


@pytest.mark.parametrize("form", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_normed_layer(device, form):
    assert frames_per_unit(lambda: [form(nn.Conv2d(16, 16, 1))], device) <= 6
