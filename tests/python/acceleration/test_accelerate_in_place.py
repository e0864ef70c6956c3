"""In inference a norm overwrites the output of its convolution, if nothing else has seen that."""

import pytest
import torch
from parts import Parts, sequences
from torch import nn

import ridgeline
from model_checks import twins


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_every_plan_gives_the_same_bits_in_place(planned_device, memory_format, dtype):
    for channels, side in ((16, 8), (6, 37), (8, 160)):
        norms = (nn.BatchNorm2d(channels), nn.InstanceNorm2d(channels), nn.GroupNorm(2, channels))
        x = torch.randn(3, 2, side, side).to(planned_device, dtype, memory_format=memory_format)
        for norm, training in (*((norm, True) for norm in norms), (norms[0], False)):
            model = nn.Sequential(nn.Conv2d(2, channels, 1), norm, nn.SiLU()).train(training)
            ridgeline.accelerate(model.to(planned_device, dtype), memory_format=memory_format)
            expected = model(x)
            with torch.no_grad():
                assert torch.equal(model(x), expected)


@pytest.mark.gpu
def test_a_layer_holds_one_activation():
    model = nn.Sequential(nn.Conv1d(1, 64, 1, bias=False), nn.BatchNorm1d(64), nn.ReLU())
    model, x = ridgeline.accelerate(model.cuda().eval()), torch.randn(1, 1, 2**18, device="cuda")
    with torch.inference_mode():
        size = model(x).nbytes
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model(x)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * size


def kept(self, x):
    y = self.conv(x)
    z = self.norm(y)
    return self.relu(z), y


def viewed(self, x):
    y = self.conv(x)
    view = y[0]
    y = self.norm(y)
    return self.relu(y), view


def aliased(self, x):
    y = z = self.conv(x)
    return self.relu(self.norm(y)), self.other(z)


def given(self, x):
    return self.relu(self.norm(x)), x


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("forward", [kept, viewed, aliased, given])
def test_what_has_been_seen_is_not_overwritten(forward, bias):
    model = type("Model", (Parts,), {"forward": forward})()
    model.conv = nn.Conv1d(4, 4, 1, bias=bias)
    (plain, fast), x = twins(model), sequences()
    with torch.inference_mode():
        torch.testing.assert_close(fast(x.clone()), plain(x.clone()))
