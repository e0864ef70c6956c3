"""`ridgeline.nn` and `ridgeline.compat` beside PyTorch's layers."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ridgeline
from norm_oracle import assert_matches, formula, moments
from ridgeline import compat

LAYERS = [
    ("InstanceNorm1d", (4,), (3, 4, 9)),
    ("InstanceNorm1d", (4,), (4, 9)),
    ("InstanceNorm2d", (4,), (4, 5, 6)),
    ("InstanceNorm3d", (4,), (2, 4, 3, 4, 5)),
    ("BatchNorm1d", (4,), (7, 4)),
    ("BatchNorm2d", (4,), (3, 4, 5, 6)),
    ("BatchNorm3d", (4,), (2, 4, 3, 4, 5)),
]
SETTINGS = [
    {"affine": True, "track_running_stats": True},
    {"affine": False, "track_running_stats": False},
    {"affine": True, "track_running_stats": True, "momentum": None, "eps": 1e-3},
]


@pytest.mark.parametrize(
    ("name", "args", "shape", "settings"),
    [(*layer, settings) for layer in LAYERS for settings in SETTINGS]
    + [("GroupNorm", (2, 4), (3, 4, 5), {"affine": affine}) for affine in (True, False)],
)
def test_trains_and_evaluates_like_pytorch(device, name, args, shape, settings):
    theirs = getattr(torch.nn, name)(*args, **settings).double().to(device)
    ours = getattr(ridgeline.nn, name)(*args, **settings, activation="silu").double().to(device)
    assert isinstance(ours, type(theirs))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    for training in (True, True, False, True):
        x, residual = torch.randn(2, *shape, dtype=torch.float64, device=device).requires_grad_()
        found = ours.train(training)(x, residual)
        expected = torch.nn.functional.silu(theirs.train(training)(x) + residual)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            torch.autograd.grad(found.sin().sum(), [x, residual, *ours.parameters()]),
            torch.autograd.grad(expected.sin().sum(), [x, residual, *theirs.parameters()]),
        )
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_no_momentum(device):
    batch = ridgeline.nn.BatchNorm1d(1, momentum=None).to(device)
    instance = ridgeline.nn.InstanceNorm1d(1, momentum=None, track_running_stats=True).to(device)
    for mean in (1.0, 2.0, 6.0):
        for layer in (batch, instance):
            layer(torch.tensor([[[mean - 1, mean + 1]]], device=device))
    assert batch.running_mean.item() == pytest.approx(3)
    assert (instance.running_mean.item(), instance.running_var.item()) == (0, 1)


def test_layer_errors():
    with pytest.raises(ValueError, match="activation must be one of"):
        ridgeline.nn.GroupNorm(2, 4, activation="swish")
    with pytest.raises(ValueError, match="expected 4D input"):
        ridgeline.nn.BatchNorm2d(4)(torch.randn(2, 4, 5))
    with pytest.raises(ValueError, match="num_features is 4"):
        ridgeline.nn.InstanceNorm1d(4, affine=True)(torch.randn(2, 3, 5))
    with pytest.warns(UserWarning, match="num_features is 4"):
        ridgeline.nn.InstanceNorm1d(4)(torch.randn(2, 3, 5))


def test_copies_keep_the_activation():
    layer = ridgeline.nn.BatchNorm1d(4, activation="leaky_relu", negative_slope=0.3)
    x = torch.randn(5, 4)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert "activation='leaky_relu', negative_slope=0.3" in repr(other)
        assert torch.equal(other(x), layer(x))


def test_meta_device():
    layer = ridgeline.nn.BatchNorm2d(4, device="meta", activation="relu")
    x = torch.empty(2, 4, 5, 6, device="meta", requires_grad=True)
    assert torch.autograd.grad(layer(x, x).sum(), x)[0].shape == x.shape


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "args"), [("Instance", (4,)), ("Batch", (4,)), ("Group", (2, 4))])
def test_autocast_keeps_the_input_dtype(device, kind, args, dtype):
    name = f"{kind}Norm" + "1d" * (kind != "Group")
    layer = getattr(ridgeline.nn, name)(*args, affine=True).to(device)
    for given in (dtype, torch.float32):
        x = torch.randn(3, 4, 20, device=device).to(given)
        with torch.autocast(device, dtype):
            y = layer(x)
        assert y.dtype == given
        assert_matches(y.detach(), formula(x, kind.lower(), 2))
        assert torch.autograd.grad(y.sum(), layer.weight)[0].dtype == torch.float32


def test_autocast_lets_group_norm_mix_dtypes(device):
    layer = ridgeline.nn.GroupNorm(2, 4, device=device, dtype=torch.bfloat16)
    x = torch.randn(3, 4, 20, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_matches(layer(x).detach(), formula(x, "group", 2))


class Tagged(torch.Tensor):
    pass


def test_tensor_subclasses_come_back():
    x = torch.randn(2, 4, 5)
    y = ridgeline.nn.GroupNorm(2, 4)(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert_matches(y.detach().as_subclass(torch.Tensor), formula(x, "group", 2))


@pytest.mark.gpu
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("name", ["BatchNorm1d", "InstanceNorm1d"])
def test_cuda_graph(planned_device, name, momentum):
    if planned_device == "cpu":
        pytest.skip("graphs are the GPU's")
    settings = {"affine": True, "track_running_stats": True, "activation": "relu", "device": "cuda"}
    layer = getattr(ridgeline.nn, name)(8, momentum=momentum, **settings)
    twin = copy.deepcopy(layer)
    x = torch.randn(4, 8, 30001, device="cuda", requires_grad=True)

    def step(module):
        y = module(x, x)
        return y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], y.detach())

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(layer)
    for _ in range(3):
        x.detach().normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step(twin)))
    assert all(map(torch.equal, layer.buffers(), twin.buffers()))


def test_threads_and_streams(device):
    layer = ridgeline.nn.InstanceNorm1d(8, affine=True, activation="silu", device=device)
    x = torch.randn(4, 8, 100_000, device=device)
    expected = layer(x * 2).sum().item()

    def run(_):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [layer(x * 2).sum().item() for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == [[expected] * 5] * 4


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("use_input_stats", [False, True])
def test_nvfuser_functions(device, channels_last, affine, use_input_stats):
    x, dy = torch.randn(2, 2, 4, 3, 4, 5, device=device)
    weight, bias, *running = torch.rand(4, 4, device=device) + 0.5
    exact = [
        t.double().requires_grad_() for t in (x, weight if affine else weight**0, bias * affine)
    ]
    frozen = None if use_input_stats else running
    expected = formula(exact[0], "instance", 1, *exact[1:], frozen=frozen)
    mean, var = (t.double().expand(2, 4) for t in frozen or moments(x.double(), "instance"))
    gradients = torch.autograd.grad(expected, exact, dy.double())

    def given(tensor):
        return tensor.movedim(1, -1).contiguous() if channels_last else tensor

    if not affine:
        weight = bias = torch.empty(())
    out, *saved = compat.instance_norm_nvfuser_forward(
        given(x), weight, bias, *running, use_input_stats, 0.1, 1e-5, channels_last
    )
    found = compat.instance_norm_nvfuser_backward(
        given(x), given(dy), weight, *running, *saved, use_input_stats, 1e-5, channels_last
    )
    wanted = (
        given(expected.detach()),
        mean,
        (var + 1e-5).rsqrt(),
        given(gradients[0]),
        *gradients[1:],
    )
    for ours, theirs in zip((out, *saved, *found), wanted, strict=True):
        assert_matches(ours, theirs)


def test_nvfuser_layer_moves_between_devices(device):
    x = torch.randn(2, 4, 3, 4, 5, device=device)
    assert_matches(compat.InstanceNorm3dNVFuser(4).to(device)(x), formula(x, "instance"))


def test_import_loads_no_framework():
    code = "import sys, ridgeline; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
