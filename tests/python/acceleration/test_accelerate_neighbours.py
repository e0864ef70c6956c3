"""The convolution before a norm, PReLU after it, and other libraries' layers."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ridgeline
from model_checks import absorbed_biases, assert_same_results, fusions, twins


def draw(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d(6),
        nn.BatchNorm2d(6, momentum=None),
        nn.InstanceNorm2d(6, track_running_stats=True),
        nn.GroupNorm(2, 6),
    ],
    ids=["batch", "cumulative", "instance", "group"],
)
@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv2d(4, 6, 3, padding="same", padding_mode="reflect", groups=2),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2, dilation=2),
    ],
    ids=["plain", "transposed"],
)
def test_bias_keeps_its_key_gradient_and_running_mean(device, conv, norm):
    model = nn.Sequential(conv, nn.Dropout(0), nn.Sequential(norm, nn.PReLU()))
    plain, fast = twins(copy.deepcopy(model), device)
    assert_same_results(plain, fast, draw(3, 4, 5, 5, device=device))
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert (absorbed_biases(fast), fusions(fast)) == (["2.0"], {"2.0": "prelu"})


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4, affine=True)], (4, 4, 4)),
        ([nn.Conv2d(4, 4, 1), nn.BatchNorm1d(4)], (4, 4, 4)),
        ([nn.Conv1d(4, 4, 1), nn.InstanceNorm2d(4, affine=True), nn.PReLU(4)], (4, 4, 4)),
        ([nn.Conv1d(4, 4, 1), nn.Dropout(1e-9), nn.Tanh(), nn.BatchNorm1d(4)], (3, 4, 5)),
    ],
    ids=["both unbatched", "conv unbatched", "norm unbatched", "apart"],
)
def test_bias_stays_where_the_channels_differ_or_code_intervenes(layers, shape):
    plain, fast = twins(nn.Sequential(*layers))
    assert_same_results(plain, fast, draw(*shape))
    assert absorbed_biases(fast) == []


def test_a_hook_on_the_convolution_sees_its_bias():
    plain, fast = twins(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)))
    seen, x = [], draw(3, 4, 5)
    fast[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    fast(x)
    torch.testing.assert_close(seen, [plain[0](x)])


class Conditioned(nn.Module):
    def __init__(self, norm, act):
        super().__init__()
        self.conv, self.project, self.norm, self.act = (
            nn.Conv1d(4, 4, 1),
            nn.Linear(5, 4),
            norm,
            act,
        )

    def forward(self, x, time):
        h = self.conv(x)
        time = self.project(self.act(time))[:, :, None]
        h = h + time
        return self.norm(h)


@pytest.mark.parametrize("rows", [3, 1])
@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 4), nn.BatchNorm1d(4)], ids=["group", "batch"])
def test_an_embedding_joins_the_bias(device, norm, rows):
    plain, fast = twins(Conditioned(copy.deepcopy(norm), nn.SiLU()), device)
    assert_same_results(plain, fast, draw(3, 4, 5, device=device), draw(rows, 5, device=device))
    assert ("and an embedding" in ridgeline.explain(fast)) == (rows == 3)


def test_a_convolution_runs_before_its_input_is_overwritten():
    results = []
    for model in twins(Conditioned(nn.GroupNorm(2, 4), nn.SiLU(inplace=True))):
        x = torch.linspace(-2, 2, 60, dtype=torch.float64).view(3, 4, 5)
        with torch.no_grad():
            results.append(model(x, x[:, 0]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("first", [nn.Conv1d(4, 4, 1), nn.Identity()], ids=["conv", "float32"])
def test_autocast_keeps_the_dtypes(device, first):
    plain = nn.Sequential(copy.deepcopy(first), nn.BatchNorm1d(4), nn.PReLU()).to(device)
    fast = ridgeline.accelerate(copy.deepcopy(plain))
    x = torch.randn(8, 4, 50, device=device)
    with torch.autocast(device, torch.bfloat16):
        found, expected = fast(x), plain(x)
    # PyTorch rounds to bfloat16 after each of the bias, the norm and the slope.
    torch.testing.assert_close(
        found, expected, rtol=0, atol=3 * 2**-8 * expected.abs().max().item()
    )
    assert fusions(fast) == {"1": "prelu" if isinstance(first, nn.Conv1d) else None}


@pytest.mark.parametrize(
    ("name", "options", "fusion"),
    [
        ("BatchNormAct2d", {"act_layer": "silu"}, "silu"),
        ("BatchNormAct2d", {"act_layer": "prelu"}, "prelu"),
        ("BatchNormAct2d", {"apply_act": False}, "relu6"),
        ("BatchNormAct2d", {"act_layer": "mish"}, None),
        ("GroupNormAct", {"num_groups": 2, "act_layer": "gelu"}, "gelu"),
        ("GroupNormAct", {"num_groups": 2, "drop_layer": nn.Dropout2d}, "relu"),
        ("GroupNorm1", {}, "relu6"),
    ],
)
def test_timm_norms(device, name, options, fusion):
    kind = getattr(pytest.importorskip("timm.layers"), name)
    plain, fast = twins(nn.Sequential(nn.Conv2d(4, 4, 1), kind(4, **options), nn.ReLU6()), device)
    x = draw(3, 4, 5, 5, device=device)
    assert_same_results(plain, fast, x)
    assert (fusions(fast), absorbed_biases(fast)) == ({"1": fusion}, ["1"])
    assert_same_results(plain[1], pickle.loads(pickle.dumps(fast[1])), x)
    assert isinstance(fast[1], kind)
    assert type(ridgeline.restore(fast)[1]) is kind


def test_a_timm_norm_that_does_more_is_left_alone(monkeypatch):
    kind = pytest.importorskip("timm.layers").GroupNorm1Act

    def forward(self, x):
        return self.act(x).tanh()

    forward.__code__ = forward.__code__.replace(co_qualname="GroupNorm1Act.forward")
    monkeypatch.setattr(kind, "forward", forward)
    assert "it has its own forward" in ridgeline.explain(ridgeline.accelerate(kind(4)))


@pytest.mark.parametrize(
    ("name", "fusion"),
    [("gelu", "gelu"), ("silu", "silu"), ("gelu_python", None), ("gelu_new", None)],
)
def test_transformers_activations(name, fusion):
    activation = pytest.importorskip("transformers.activations").ACT2FN[name]
    plain, fast = twins(nn.Sequential(nn.GroupNorm(2, 4), activation))
    assert_same_results(plain, fast, draw(3, 4, 5))
    assert fusions(fast) == {"0": fusion}
