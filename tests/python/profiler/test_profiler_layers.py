"""Time by module, which must not change what runs."""

import contextlib
import copy
import gc
import time
import weakref

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import ridgeline
from profiles import MS
from ridgeline.profiler import LineProfile


class Nap(nn.Module):
    def __init__(self, forward=0.0, backward=0.0):
        super().__init__()
        self.pauses = forward, backward

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, pauses):
            ctx.save_for_backward(x)
            ctx.pause = pauses[1]
            time.sleep(pauses[0])
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            time.sleep(ctx.pause)
            return grad * ctx.saved_tensors[0], None

    def forward(self, x):
        return self.Function.apply(x, self.pauses)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(Nap(0.06), Nap(0, 0.06)), Nap()])
        self.unused = nn.ReLU()

    def forward(self, x):
        return nn.ReLU()(self.blocks[1](self.blocks[1](self.blocks[0](x))))

    def predict(self, x):
        return self.blocks[1](x)


def by_name(profile):
    return {layer.name: layer for layer in profile.report().layers}


def calls(profile):
    return {name: layer.calls for name, layer in by_name(profile).items()}


def test_each_layer_has_its_own_time():
    model = Net()
    with LineProfile() as profile:
        model(torch.ones(2, requires_grad=True)).sum().backward()
    assert [(each.name, each.kind, each.calls) for each in profile.report().layers] == [
        ("", "Net", 1),
        ("blocks.0", "Sequential", 1),
        ("blocks.0.0", "Nap", 1),
        ("blocks.0.1", "Nap", 1),
        ("blocks.1", "Nap", 2),
    ]
    layers = by_name(profile)
    assert [name for name, each in layers.items() if each.self_ns >= 50 * MS] == ["blocks.0.0"]
    assert [name for name, each in layers.items() if each.backward_ns >= 50 * MS] == ["blocks.0.1"]
    assert layers[""].time_ns == sum(layer.self_ns for layer in layers.values())
    assert "      0       Nap" in profile.dump_string()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_that_runs_again_is_not_charged_to_another(device, reentrant):
    model, x = Net(), torch.ones(2, device=device, requires_grad=True)
    with LineProfile() as profile:
        checkpoint(model.blocks[0], x, use_reentrant=reentrant).sum().backward()
    first, second = by_name(profile)["0"], by_name(profile)["1"]
    assert (first.calls, profile.report().steps) == (2, 1)
    assert first.self_ns >= 120 * MS > 50 * MS > first.backward_ns
    assert 55 * MS <= second.backward_ns < 110 * MS


def test_parts_that_are_called_from_outside_get_their_owners_names():
    model, other, x = Net(), Net(), torch.ones(2)
    with LineProfile() as profile:
        model.blocks[1](x)
        model.predict(x)
        model(x)
        other.predict(x)
    found = {(each.model, each.name): each.calls for each in profile.report().layers}
    assert {key: count for key, count in found.items() if "blocks.0" not in key[1]} == {
        ("Net", ""): 1,
        ("Net", "blocks.1"): 4,
        ("Net 2", ""): 0,
        ("Net 2", "blocks.1"): 1,
    }


def test_a_running_methods_tensors_are_not_kept():
    class Owner(Net):
        def frees(self):
            large = torch.ones(2)
            reference = weakref.ref(large)
            self.unused(large)
            del large
            return reference() is None

    with LineProfile() as profile:
        assert Owner().frees()
    assert calls(profile) == {"": 0, "unused": 1}


def test_a_lazy_layer_is_shown_as_what_it_becomes():
    model = nn.Sequential(nn.LazyBatchNorm1d())
    with LineProfile() as profile:
        for _ in range(2):
            model(torch.ones(2, 4))
    assert (by_name(profile)["0"].kind, by_name(profile)["0"].replaceable) == ("BatchNorm1d", True)


def test_modules_that_come_and_go_share_a_row_and_are_not_kept():
    with LineProfile() as profile:
        for _ in range(50):
            layer = nn.Linear(2, 2)
            layer(torch.ones(2))
            reference = weakref.ref(layer)
            del layer
    gc.collect()
    assert reference() is None
    assert [(each.model, each.calls) for each in profile.report().layers] == [("Linear", 50)]


@pytest.mark.parametrize("in_python", [False, True])
def test_an_accelerated_model_stays_fused_and_has_all_its_layers(device, in_python):
    plain = torchvision.models.resnet18(num_classes=4).to(device)
    model, twin = (ridgeline.accelerate(copy.deepcopy(plain)) for _ in range(2))
    x = torch.randn(2, 3, 33, 33, device=device)
    profiles = LineProfile(), LineProfile(), contextlib.nullcontext()
    for each, profile in zip((plain, model, twin), profiles, strict=True):
        with profile, torch.device(device) if in_python else contextlib.nullcontext():
            each(x).sum().backward()
    assert ridgeline.explain(model) == ridgeline.explain(twin)
    assert "20 fused" not in ridgeline.explain(plain)
    assert calls(profiles[1]) == calls(profiles[0])
    for profile, replaceable in zip(profiles[:2], (True, False), strict=True):
        report = profile.report()
        assert (report.warnings, report.steps) == ([], 1)
        heavy = [each for each in report.layers if each.kind in ("Conv2d", "BatchNorm2d")]
        assert [each.replaceable for each in heavy] == [False, replaceable] * 20
        assert all(each.self_ns > 0 and each.backward_ns > 0 for each in heavy)
        if device == "cuda":
            assert all(each.gpu_ns > 0 and each.backward_gpu_ns > 0 for each in heavy)
            in_layers = sum(each.gpu_ns + each.backward_gpu_ns for each in report.layers)
            on_lines = sum(each.gpu_ns + each.backward_gpu_ns for each in report.lines)
            assert 0.95 * on_lines < in_layers <= on_lines
    fused = [each for each in profiles[1].report().layers if each.kind == "ReLU"]
    assert not any(each.backward_ns or each.gpu_ns for each in fused)


def test_a_model_that_is_accelerated_meanwhile_gets_no_hint():
    model, x = nn.Sequential(nn.GroupNorm(2, 4)), torch.ones(1, 4, 2)
    with LineProfile() as profile:
        model(x)
        ridgeline.accelerate(model)(x)
    assert not any(layer.replaceable for layer in profile.report().layers)


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
def test_weight_norms_hook_has_a_row():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)))
    with LineProfile() as profile:
        model(torch.ones(4)).sum().backward()
    hook = by_name(profile)["0.weight"]
    assert (hook.kind, hook.replaceable, hook.backward_ns > 0) == ("WeightNorm", True, True)


@pytest.mark.parametrize("warm", [False, True])
def test_a_compiled_model_and_optimiser_are_not_compiled_again(warm):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()))
    optimiser = torch.optim.SGD(model.parameters())
    torch.compiler.reset()
    model[1] = torch.compile(model[1], backend="aot_eager")
    update = torch.compile(optimiser.step, backend="eager")

    def step():
        model(torch.randn(2, 4)).sum().backward()
        update()

    with LineProfile() if not warm else contextlib.nullcontext():
        step()
    with torch.compiler.set_stance("fail_on_recompile"):
        with LineProfile() as profile:
            step()
            step()
        step()
    report = profile.report()
    assert (report.steps, report.warnings) == (2, [])
    assert calls(profile) == {"": 2, "0": 2, "1": 2}
    assert by_name(profile)["1"].backward_ns > 0
