"""Norms of any class are recognised by what they compute, and lookalikes are left alone."""

import copy
import importlib
import io
import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import ridgeline
from model_checks import assert_same_results, fusions, ran_on_kernels, twins
from norm_oracle import laid_out

pytestmark = pytest.mark.usefixtures("runtime", "any_size")
SEEN, GLOBAL_EPS = [], 0.25


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.rand(6)) for _ in range(2))
        self.eps, self.calls, self.seen = 0.1, 0, []

    def inverse(self, x, dim=-1):
        return torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + self.eps)


def custom(forward):
    return type("CustomNorm", (Custom,), {"forward": forward})()


def centred_by_hand(self, x):
    distance = x - x.mean(1, keepdim=True)
    deviation = torch.sqrt((distance**2).mean(1, keepdim=True) + self.eps)
    return self.weight[:, None] * (distance / deviation) + self.bias[:, None]


FORMULAS = {
    "rms": lambda self, x: self.weight * (x * self.inverse(x)),
    "offset": lambda self, x: x * self.inverse(x) * (1 + self.weight) + self.bias,
    "no weight": lambda self, x: x / (torch.mean(x * x, -1, True) + GLOBAL_EPS) ** 0.5,
    "reciprocal": lambda self, x: x * (1 / (x.square().mean(-1, True) + 1e-6).sqrt()),
    "channels": centred_by_hand,
    "variance": lambda self, x: (x - x.mean(-1, True)) * (x.var(-1, False, True) + 1).rsqrt(),
    "two axes": lambda self, x: functional.layer_norm(x, (6, 6), eps=self.eps),
    "moved": lambda self, x: functional.rms_norm(x.movedim(1, -1), [6], self.weight).movedim(-1, 1),
    "length": lambda self, x: functional.normalize(x) * math.sqrt(6) * self.weight[:, None] + 0.0,
}


def counting(self, x):
    self.calls += 1
    return x * self.inverse(x)


def logging(self, x):
    SEEN.append(x)
    return x * self.inverse(x)


def recording(self, x):
    self.seen.append(1)
    return x * self.inverse(x)


def in_place(self, x):
    x *= self.inverse(x.clone())
    return x


def catching(self, x):
    try:
        x = x.abs()
    except Exception:
        x = x.float()
    return x * self.inverse(x)


LOOKALIKES = {
    "eps outside": lambda self, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps),
    "a sum": lambda self, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + self.eps),
    "unbiased": lambda self, x: (x - x.mean(-1, True)) * x.var(-1, keepdim=True).rsqrt(),
    "half centred": lambda self, x: (x - x.mean(-1, keepdim=True)) * self.inverse(x),
    "two kinds of axis": lambda self, x: x * self.inverse(x, 0) * self.weight,
    "a factor": lambda self, x: 2 * x * self.inverse(x),
    "a term": lambda self, x: x * self.inverse(x) + 1,
    "bias first": lambda self, x: (x * self.inverse(x) + self.bias) * self.weight,
    "weight twice": lambda self, x: x * self.inverse(x) * self.weight + self.weight,
    "detached": lambda self, x: x * self.inverse(x.detach()),
    "only the factor": lambda self, x: self.inverse(x),
    "another length": lambda self, x: functional.normalize(x) * 3.0 * self.weight[:, None],
    "transposed": lambda self, x: (x * self.inverse(x)).transpose(1, 2),
    "by value": lambda self, x: x * self.inverse(x) if x.mean(-1, True).sum() > 0 else x,
    "counting": counting,
    "logging": logging,
    "recording": recording,
    "default correction": lambda self, x: (
        (x - x.mean(-1, True)) * x.var(-1, correction=None, keepdim=True).rsqrt()
    ),
    "rounding": lambda self, x: (x * self.inverse(x)).to(torch.bfloat16).to(x.dtype),
    "in place": in_place,
    "catching": catching,
}


def cube(device, dtype=torch.float64):
    return torch.randn(3, 6, 6, dtype=dtype, device=device)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_runs_on_the_kernels_and_keeps_its_layout(device, name):
    plain, fast = twins(custom(FORMULAS[name]), device)
    for x in (cube(device), cube(device).mT, laid_out(cube(device), "chwn")):
        assert_same_results(plain, fast, x)
        assert fast(x).stride() == plain(x).stride()
    assert ran_on_kernels(fast) == (1, 1)


@pytest.mark.parametrize("name", LOOKALIKES)
@pytest.mark.filterwarnings("ignore:.*found no norm")
def test_a_lookalike_is_left_alone_and_is_not_run(name):
    SEEN.clear()
    plain, fast = twins(custom(LOOKALIKES[name]))
    assert re.search(r"left alone: its forward .+\.py:\d+\)$", ridgeline.explain(fast))
    assert (fast.calls, SEEN, vars(fast).keys()) == (0, [], vars(plain).keys())


def test_a_row_shorter_than_the_least_length(device):
    plain, fast = twins(custom(FORMULAS["length"]), device)
    x = cube(device)
    x[0], x[1] = 0, x[1] * 1e-14
    results = []
    for model in (fast, plain):
        leaf = x.clone().requires_grad_()
        results.append([model(leaf), torch.autograd.grad(model(leaf), leaf, torch.ones_like(x))])
    torch.testing.assert_close(*results)


def test_changes_after_accelerate_are_followed(device, monkeypatch):
    def forward(self, x):
        y = x * (
            self.inverse(x) if self.training else (x * x).mean(-1, True).add(GLOBAL_EPS).rsqrt()
        )
        return y if self.weight is None else y * self.weight

    plain, fast = twins(custom(forward), device)
    changes = [
        lambda model: setattr(model, "eps", 2.0),
        lambda model: monkeypatch.setitem(globals(), "GLOBAL_EPS", 3.0),
        lambda model: setattr(model, "weight", None),
        lambda model: setattr(model, "weight", nn.Parameter(model.bias.detach()[:, None] + 1)),
        lambda model: setattr(model, "weight", nn.Parameter(model.bias.detach() + 1)),
        lambda model: monkeypatch.setattr(torch, "rsqrt", torch.cos),
        lambda model: monkeypatch.setattr(Custom, "inverse", lambda self, x: x.sin()),
        lambda model: nn.utils.parametrize.register_parametrization(model, "weight", nn.Tanh()),
    ]
    for change in changes:
        assert_same_results(plain, fast, cube(device))
        for model in (plain, fast):
            change(model)
    assert_same_results(plain, fast, cube(device))


def test_an_input_that_does_not_fit_gets_pytorchs_answer(device):
    plain, fast = twins(nn.Sequential(custom(FORMULAS["rms"]), nn.LayerNorm(6)), device)
    assert_same_results(plain, fast, cube(device)[..., :1])
    assert_same_results(plain, fast, cube(device)[:0])
    with pytest.raises(RuntimeError, match="normalized_shape"):
        fast[1](cube(device)[..., :5])
    torch.testing.assert_close(fast[1](input=cube(device).fill_(1)), plain[1].bias.expand(3, 6, 6))


def library_layers():
    import timm.layers
    import torchvision
    from diffusers.models import normalization
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm
    from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
    from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    return [
        *(kind(8) for kind in (nn.LayerNorm, nn.RMSNorm, GemmaRMSNorm, LlamaRMSNorm, T5LayerNorm)),
        *(
            getattr(timm.layers, name)(8)
            for name in ("LayerNorm", "LayerNorm2d", "RmsNorm", "RmsNorm2d")
        ),
        ConvNextLayerNorm(8, data_format="channels_first"),
        normalization.FP32LayerNorm(8),
        normalization.RMSNorm(8, 1e-6, bias=True),
        normalization.RMSNorm(8, 1e-6, elementwise_affine=False),
        WanRMS_norm(8),
        WanRMS_norm(8, bias=True),
        torchvision.ops.FrozenBatchNorm2d(8),
        DetrFrozenBatchNorm2d(8),
    ]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layer_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_other_libraries_layers_keep_their_dtype_and_layout(device, dtype, layer_dtype, autocast):
    channels_last = (0, 2, 3, 1)
    for plain in library_layers():
        for tensor in plain.to(device, layer_dtype).state_dict().values():
            tensor.uniform_(0.5, 1.5)
        fast = ridgeline.accelerate(copy.deepcopy(plain))
        for order in ((0, 1, 2, 3), (0, 2, 1, 3), channels_last):
            x = torch.empty_permuted((2, 8, 3, 8), order, dtype=dtype, device=device).normal_()
            with torch.autocast(device, torch.bfloat16, autocast):
                try:
                    expected = plain(x)
                except RuntimeError:  # PyTorch refuses some mixes
                    continue
                found = fast(x)
            assert (found.dtype, found.stride()) == (expected.dtype, expected.stride()), plain
            # The original rounds after each of its ops.
            error = 1e-5 if dtype == layer_dtype == torch.float32 else 2**-6
            assert (found - expected).abs().max() < error * expected.abs().max(), plain
            is_pytorchs = order == channels_last and (
                type(plain) is nn.RMSNorm or type(plain).__name__ == "RmsNorm"
            )
            assert is_pytorchs or ran_on_kernels(fast) == (1, 1), plain


def rms_norm_classes():
    """Each class of transformers with such a name, compiled alone: importing them all is slow."""
    root = Path(pytest.importorskip("transformers").__file__).parent
    for path in sorted(root.glob("models/*/modeling_*.py")):
        text = path.read_text(encoding="utf-8")
        for found in re.finditer(r"^class (\w*(?:RMS|Rms)\w*)\(.*:\n(?:(?: .*)?\n)*", text, re.M):
            scope = {"torch": torch, "nn": nn, "F": functional, "__name__": path.stem}
            try:
                exec(f"from __future__ import annotations\n{found[0]}", scope)
            except NameError:
                scope = vars(
                    importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
                )
            yield scope[found[1]]


class Sizes(int):
    """Serves as a width, or as a config that has one."""

    hidden_size, rms_norm_eps = 8, 1e-6


@pytest.mark.filterwarnings("ignore:.*found no norm")
def test_nine_in_ten_rms_norms_of_transformers():
    taken, classes = 0, list(rms_norm_classes())
    for kind in classes:
        for arguments in ((8,), (Sizes(8),), (8, 1e-6)):
            try:
                plain = kind(*arguments)
                expected = plain(x := torch.randn(2, 3, 8))
            except (AttributeError, NameError, TypeError):
                continue
            for parameter in plain.parameters():
                nn.init.normal_(parameter)
            expected, fast = plain(x), ridgeline.accelerate(plain)
            torch.testing.assert_close(fast(x), expected)
            taken += ran_on_kernels(fast) == (1, 1)
            break
    assert taken >= 0.9 * len(classes) > 150


def small_transformer():
    layer = nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True, norm_first=True)
    return nn.Sequential(layer, custom(FORMULAS["rms"]), nn.SiLU())


def test_copies_pickles_and_restore(device):
    plain, fast = twins(nn.Sequential(nn.Linear(6, 6), nn.RMSNorm(6), nn.SiLU()), device)
    fast(cube(device))
    torch.save(fast, file := io.BytesIO())
    file.seek(0)
    for twin in (copy.deepcopy(fast), torch.load(file, weights_only=False)):
        assert_same_results(plain, twin, cube(device))
        assert fusions(twin) == {"1": "silu"}
    for restored, original in zip(ridgeline.restore(fast).modules(), plain.modules(), strict=True):
        assert vars(restored).keys() == vars(original).keys()


def test_the_compiler_gets_the_plain_models_graph(device):
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    x = cube(device)
    for model in twins(small_transformer(), device):
        torch.compiler.reset()
        torch.testing.assert_close(
            torch.compile(model, backend=backend, fullgraph=True)(x), model(x)
        )
    assert graphs[0] == graphs[1]


@pytest.mark.filterwarnings("ignore")
def test_torchscript_fx_export_and_torch_func_get_the_plain_layers(device):
    plain, fast = twins(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.SiLU()), device)
    x = cube(device)
    torch.testing.assert_close(torch.func.jacrev(fast)(x), torch.func.jacrev(plain)(x))
    converted = [torch.fx.symbolic_trace(fast), torch.export.export(fast, (x,)).module()]
    if hasattr(torch.jit, "script"):
        converted += [torch.jit.trace(fast, x), torch.jit.script(fast)]
    for each in converted:
        torch.testing.assert_close(each(x), plain(x))
        assert "ridgeline" not in str(each.graph)
