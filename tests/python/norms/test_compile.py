"""torch.compile, torch.export and opcheck."""

import copy

import pytest
import torch
import torchvision
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend

import ridgeline
from norm_oracle import KINDS, laid_out
from ridgeline._activation import NAMES, RELU


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("activation", ["relu", "prelu"])
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("mode", [*KINDS, "frozen"])
def test_opcheck(device, mode, layout, activation):
    x, residual = (laid_out(torch.randn(3, 4, 7, device=device), layout) for _ in range(2))
    weight, bias, mean, var = (torch.rand(4, device=device) for _ in range(4))
    running = (None, None) if mode == "group" else (mean, var)
    kind = KINDS.index(mode) if mode in KINDS else 1
    options = (kind, 2, mode != "frozen", 1e-5, NAMES.index(activation), 0.1)
    small = [torch.rand(4, device=device) if activation == "prelu" else None for _ in range(2)]
    operands = (x, weight, bias, residual, *small)
    ops = torch.ops.ridgeline

    y, statistics, *mask = ops.norm(*operands, *running, *options, True)
    saved = (
        x,
        weight,
        bias,
        None if mask else residual,
        *small,
        statistics,
        mask[0] if mask else None,
    )
    torch.library.opcheck(ops.norm_grad.default, (y, *saved, *options, 15 if mask else 63))
    torch.library.opcheck(
        ops.norm_tracking.default,
        (*operands, *running, None, 0.1, *options, True),
        test_utils=("test_schema", "test_faketensor"),  # eager only: the compiler gets `norm`
    )
    tracked = [operand if operand is None else operand.requires_grad_() for operand in operands]
    torch.library.opcheck(ops.norm.default, (*tracked, *running, *options, True))


def assert_same_step(found_model, expected_model, *inputs):
    results = []
    for model in (found_model, expected_model):
        y = model(*inputs)
        gradients = torch.autograd.grad(y.sin().sum(), [*inputs, *model.parameters()])
        results.append((y, gradients, list(model.buffers())))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "layer",
    [
        ridgeline.nn.BatchNorm2d(4, activation="relu"),
        ridgeline.nn.BatchNorm2d(4, momentum=None),
        ridgeline.nn.InstanceNorm2d(4, affine=True, track_running_stats=True, activation="gelu"),
        ridgeline.nn.GroupNorm(2, 4, activation="leaky_relu"),
    ],
    ids=["batch", "cumulative", "instance", "group"],
)
def test_layers_compile_once_for_all_shapes(device, layer):
    eager = copy.deepcopy(layer).double().to(device)
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True, dynamic=True)
    for training in (True, False):
        for seen, shape in enumerate(((3, 4, 5, 6), (7, 4, 9, 11), (2, 4, 8, 3))):
            inputs = [torch.randn(shape, dtype=torch.float64, device=device) for _ in range(2)]
            inputs = [laid_out(tensor, "last").requires_grad_() for tensor in inputs]
            with torch.compiler.set_stance("fail_on_recompile" if seen else "default"):
                assert_same_step(compiled.train(training), eager.train(training), *inputs)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs), eager(*inputs))


def norm_calls(graph_module):
    return [node.args for node in graph_module.graph.nodes if "ridgeline.norm" in str(node.target)]


def test_accelerated_model_is_one_graph_with_its_fusions(device):
    plain = torchvision.models.resnet18(num_classes=5).double().to(device)
    counter = CompileCounterWithBackend("aot_eager")
    fast = ridgeline.accelerate(copy.deepcopy(plain))
    compiled = torch.compile(fast, backend=counter, fullgraph=True)
    for _ in range(2):
        x = torch.randn(4, 3, 32, 32, dtype=torch.float64, device=device, requires_grad=True)
        assert_same_step(compiled, plain, x)
    (graph,) = counter.graphs
    activations = [args[12] for args in norm_calls(graph)]
    assert (len(activations), activations.count(RELU)) == (20, 17)


@pytest.mark.usefixtures("exact_hardswish")
def test_absorbed_biases_and_foreign_layers_compile(device):
    layers = pytest.importorskip("timm.layers")
    plain = nn.Sequential(
        *(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.PReLU()),
        *(nn.ConvTranspose2d(4, 4, 2), layers.BatchNormAct2d(4, act_layer=nn.Hardswish)),
    ).to(device, torch.float64)
    counter = CompileCounterWithBackend("aot_eager")
    fast = ridgeline.accelerate(copy.deepcopy(plain))
    x = torch.randn(2, 4, 5, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert_same_step(torch.compile(fast, backend=counter, fullgraph=True), plain, x)
    calls = [(args[4] is not None, NAMES[args[12]]) for args in norm_calls(counter.graphs[0])]
    assert calls == [(True, "prelu"), (True, "hardswish")]


def test_compiled_model_notices_a_replaced_activation():
    plain = nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU())
    fast = ridgeline.accelerate(copy.deepcopy(plain))
    compiled = torch.compile(fast, backend="aot_eager", fullgraph=True, dynamic=True)
    x = torch.randn(3, 4, 5, requires_grad=True)
    for activation in (nn.LeakyReLU(0.3), nn.Tanh()):
        assert_same_step(compiled, plain, x)
        plain[1] = fast[1] = activation
    assert_same_step(compiled, plain, x)


@pytest.mark.parametrize("name", ["0", "0.0", "0.1", "0.2"])
@pytest.mark.parametrize("borrowed", [False, True])
def test_compiled_model_notices_a_replaced_forward(name, borrowed):
    def build():
        block = nn.Sequential(nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4), nn.PReLU())
        for parameter in block.parameters():
            nn.init.normal_(parameter)
        return nn.Sequential(block, nn.ReLU())

    plain, lender = build(), ridgeline.accelerate(build())
    fast = ridgeline.accelerate(copy.deepcopy(plain))
    compiled = torch.compile(fast, backend="eager", fullgraph=True)
    x = torch.randn(3, 4, 5)
    if not borrowed:  # the compiler has no guard on a stored method's owner
        torch.testing.assert_close(compiled(x), plain(x))
    forward = lender.get_submodule(name).forward if borrowed else lambda x: 2 * x
    plain.get_submodule(name).forward = fast.get_submodule(name).forward = forward
    torch.testing.assert_close(compiled(x), plain(x))
    torch.testing.assert_close(fast(x), plain(x))


@pytest.mark.parametrize("activation", [None, "relu"])
def test_compiled_autograd_traces_an_eager_forward(activation):
    layer = ridgeline.nn.GroupNorm(2, 4, activation=activation)
    inputs = [torch.randn(3, 4, 5, requires_grad=True) for _ in range(2)]
    expected = torch.autograd.grad(layer(*inputs).sin().sum(), inputs)
    loss = layer(*inputs).sin().sum()
    with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close([each.grad for each in inputs], list(expected))


def test_compiled_transform():
    layer = ridgeline.nn.GroupNorm(2, 4, activation="silu")
    gradient = torch.func.grad(lambda x: layer(x).sin().sum())
    x = torch.randn(3, 4, 5)
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), gradient(x))


def test_export():
    plain = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU()).eval()
    fast = ridgeline.accelerate(copy.deepcopy(plain))
    x = torch.randn(3, 4, 5)
    torch.testing.assert_close(torch.export.export(fast, (x,)).module()(x), plain(x))
    assert norm_calls(torch.export.export(ridgeline.restore(fast), (x,))) == []


@pytest.mark.parametrize("kind", ["InstanceNorm1d", "LayerNorm"])
def test_without_gradients_only_an_export_saves_for_backward(kind, device):
    layer, x = getattr(ridgeline.nn, kind)(4).to(device), torch.randn(3, 4, 4, device=device)
    saves = []

    def backend(graph, _):
        (call,) = (node for node in graph.graph.nodes if "ridgeline" in str(node.target))
        saves.append([each for each in call.args if type(each) is bool][-1])
        return graph

    with torch.no_grad():
        assert torch.equal(torch.compile(layer, backend=backend, fullgraph=True)(x), layer(x))
        exported = [torch.export.export(layer, (x,), strict=s).module() for s in (False, True)]
    assert saves == [False]
    x.requires_grad_()
    expected, *found = (torch.autograd.grad(f(x).sin().sum(), x) for f in (layer, *exported))
    torch.testing.assert_close(found, [expected] * 2)
