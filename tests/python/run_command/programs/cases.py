"""Ways to use a model. `cases.py NAME...` runs some of them."""

import copy
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
from networks import Block, Network, images, is_accelerated, runs_fused, train
from torch import nn

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


def losses():
    torch.manual_seed(0)
    print(*train(Network()))


def later_models():
    first = Network()
    assert not is_accelerated(first)
    assert runs_fused(first)
    assert runs_fused(Network())
    assert runs_fused(copy.deepcopy(first))
    first.second = Block()
    first(images())
    assert runs_fused(first)


def other_methods():
    for name in ("encode", "forward"):
        getattr(model := Network(), name)(images())
        assert is_accelerated(model)


def lazy_layers():
    model = nn.Sequential(nn.LazyConv2d(4, 1), nn.LazyBatchNorm2d(), nn.ReLU())
    model(images())
    assert runs_fused(model)


def threads():
    """No thread runs a model that another is still accelerating."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            model, x = Network().eval(), images()
            results = list(pool.map(model, [x] * 8))
            assert all(torch.equal(result, results[0]) for result in results)
    sys.setswitchinterval(interval)
    assert runs_fused(model)


def compiled():
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    settings = {"backend": backend, "fullgraph": True}
    wrapped, in_place, inside = Network(), Network(), Network()
    in_place.compile(**settings)

    @torch.compile(**settings)
    def step(x):
        return inside(x)

    for call in (torch.compile(wrapped, **settings), in_place, step):
        torch.compiler.reset()
        graphs.clear()
        for _ in range(3):
            call(images())
        assert len(graphs) == 1
        assert "ridgeline" in graphs[0]
        assert "relu" not in graphs[0]


def compiled_twice():
    twice = torch.compile(torch.compile(lambda x: x.sin(), backend="eager"), backend="eager")
    assert torch.equal(twice(x := images()), x.sin())
    assert torch.equal(torch.compile(torch.Tensor.sin, backend="eager")(x), x.sin())


def slices():
    layers = nn.Sequential(Block(), Block())
    layers(images())
    for _ in range(3):
        (part := layers[:1])(images())
    assert "forward" not in vars(part)


def local_variables():
    class Trainer:
        def fit(self):
            checkpoint = images()
            reference = weakref.ref(checkpoint)
            Network()(images())
            del checkpoint
            assert reference() is None

    Trainer().fit()


def odd_model():
    model = Block()
    model.modules = [model.conv]
    assert model(images()).min() == 0


def shared_weights():
    model = Network().share_memory()
    model(images())
    assert model.first.conv.weight.is_shared()
    assert is_accelerated(model)


def traced_first():
    model = Network().eval()
    torch.fx.symbolic_trace(model)
    assert runs_fused(model)


def saved():
    warnings.simplefilter("ignore")
    model, x = Network(), images()
    for block in model.children():
        nn.utils.weight_norm(block.conv)
    train(model)
    with torch.no_grad():
        torch.save((model.eval(), model.state_dict(), x, model(x)), "model.pt")
    assert "ridgeline" not in torch.export.export(model, (x,)).graph_module.code
    model = Network().eval()
    torch.save(model(x), "expected.pt")
    torch.export.save(torch.export.export(model, (x,)), "exported.pt2")
    assert runs_fused(model)
    if not HAS_TORCHSCRIPT:
        return
    torch.jit.script(model).save("scripted.pt")
    torch.testing.assert_close(torch.jit.load("scripted.pt")(x), torch.load("expected.pt"))
    assert runs_fused(model)
    torch.jit.trace(model, x).save("traced.pt")
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), Doubling())
    expected = model(x := images())
    assert torch.equal(torch.jit.script(model)(x), expected)


def loaded():
    sys.modules["ridgeline"] = None
    model, state, x, expected = torch.load("model.pt", weights_only=False)
    model.load_state_dict(state)
    torch.testing.assert_close(model(x), expected)
    others = [torch.jit.load(name) for name in ("scripted.pt", "traced.pt") if HAS_TORCHSCRIPT]
    for model in (*others, torch.export.load("exported.pt2").module()):
        torch.testing.assert_close(model(x), torch.load("expected.pt"))


def resumed_channels_last():
    model = Network()
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimiser.step()
    weight = model.first.conv.weight
    average = optimiser.state[weight]["exp_avg"].clone()
    with torch.inference_mode():
        model.eval()(images())
    assert weight.is_contiguous(memory_format=torch.channels_last)
    assert optimiser.state[weight]["exp_avg"].stride() == weight.stride()
    assert torch.equal(optimiser.state[weight]["exp_avg"], average)
    train(model.train(), optimiser)


def inference():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(Block()).to(device).eval()
    with torch.no_grad():
        for _ in range(5):
            model(images().to(device))


for name in sys.argv[1:]:
    globals()[name]()
