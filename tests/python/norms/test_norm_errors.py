"""Bad input names the argument, and changes nothing."""

import math

import pytest
import torch

import ridgeline
from ridgeline import functional

BAD = [
    ("input", lambda x: x[0, 0], r"input must have the shape \(N, C, ...\), got \(5,\)"),
    ("input", lambda x: x.long(), "input must be float16, .* got int64"),
    ("input", lambda x: x.int(), "input must be float16, .* got int32"),
    ("weight", lambda w: w[:3], r"weight must have the shape \(4,\).*got \(3,\)"),
    ("weight", lambda w: w.double(), "weight must be float32 or match the input.*got float64"),
    ("bias", lambda b: b.expand(3, 4), r"bias must have the shape .*got \(3, 4\)"),
    ("bias", lambda b: b.half(), "bias must be float32 or match"),
    ("residual", lambda r: r[:1], r"residual must have the shape \(2, 4, 5\), got \(1, 4, 5\)"),
    ("residual", lambda r: r.half(), "residual must be float32, got float16"),
    ("input_bias", lambda _: torch.ones(3, 4), "input_bias must"),
    ("negative_slope", lambda _: torch.ones(4), "needs activation 'leaky_relu', got None"),
    ("activation", lambda _: "prelu", "activation must be one of"),
    ("running_mean", lambda m: m[:2], r"running_mean must have the shape \(4,\)"),
    ("running_var", lambda v: None, "running_mean and running_var must be given together"),
    ("eps", lambda _: -1e-5, "eps must not be negative, got -1e-05"),
    ("eps", lambda _: math.nan, "eps must not be negative"),
    ("momentum", lambda _: math.inf, "momentum must be finite"),
    ("activation", lambda _: "tanh", "activation must be one of"),
    ("activation", lambda _: torch.nn.ReLU(), "activation must be one of"),
]


def arguments(device, requires_grad=False):
    return {
        "input": torch.randn(2, 4, 5, device=device, requires_grad=requires_grad),
        "running_mean": torch.zeros(4, device=device),
        "running_var": torch.ones(4, device=device),
        "weight": torch.ones(4, device=device),
        "bias": torch.ones(4, device=device),
        "residual": torch.ones(2, 4, 5, device=device),
    }


def train_batch_norm(**given):
    return functional.batch_norm(**given, training=True)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("op", [functional.instance_norm, train_batch_norm])
@pytest.mark.parametrize(("name", "spoil", "message"), BAD)
def test_bad_argument(device, op, name, spoil, message, requires_grad):
    good = arguments(device, requires_grad)
    with pytest.raises(ValueError, match=message):
        op(**good | {name: spoil(good.get(name))})
    assert good["running_mean"].tolist() == [0] * 4
    assert good["running_var"].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("name", "value"),
    [("input", [1.0]), ("weight", 2.0), ("eps", "x"), ("momentum", None), ("negative_slope", "x")],
)
def test_wrong_type(name, value):
    with pytest.raises(TypeError, match=name):
        functional.instance_norm(**arguments("cpu") | {name: value})


@pytest.mark.parametrize(
    ("slope", "message"),
    [
        (torch.ones(3), r"slope must have one value or the shape \(4,\), got \(3,\)"),
        (torch.ones(2, 4), "slope must have one value"),
        (torch.ones(4).double(), "slope must be float32 or match"),
    ],
)
def test_bad_slope(device, slope, message):
    fused = {"activation": "leaky_relu", "negative_slope": slope.to(device)}
    with pytest.raises(ValueError, match=message):
        functional.instance_norm(**arguments(device), **fused)


@pytest.mark.parametrize("groups", [3, 0, -2, 8])
def test_groups_must_divide(device, groups):
    with pytest.raises(
        ValueError, match=f"group_norm: num_groups must .* 4 channels, got {groups}"
    ):
        functional.group_norm(torch.randn(2, 4, 5, device=device), groups)


def test_batch_norm_has_no_style(device):
    with pytest.raises(ValueError, match=r"weight must have the shape \(4,\), got \(2, 4\)"):
        train_batch_norm(**arguments(device) | {"weight": torch.ones(2, 4, device=device)})


def test_evaluation_needs_running_statistics(device):
    with pytest.raises(ValueError, match="running_mean and running_var must be given in eval"):
        functional.batch_norm(torch.randn(2, 4, device=device), None, None)


def test_running_statistics_must_not_be_broadcast(device):
    given = arguments(device) | {"running_var": torch.ones(1, device=device).expand(4)}
    with pytest.raises(ValueError, match="running_var is written"):
        train_batch_norm(**given)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["weight", "bias", "residual", "running_mean", "running_var"])
@pytest.mark.parametrize(("home", "away"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_mixed_devices(name, home, away):
    given = arguments(home)
    with pytest.raises(ValueError, match=f"{name} must be on {home}.*got {away}"):
        train_batch_norm(**given | {name: given[name].to(away)})
    assert given["running_mean"].tolist() == [0] * 4


@pytest.mark.parametrize("momentum", [0.1, None])
def test_failed_call_is_not_counted(device, momentum):
    layer = ridgeline.nn.BatchNorm1d(4, momentum=momentum).to(device)
    with pytest.raises(ValueError, match="weight must have the shape"):
        layer(torch.randn(2, 5, device=device))
    assert layer.num_batches_tracked == 0


def test_same_errors_under_a_transform(device):
    def bad(x):
        return functional.group_norm(x, 2, residual=x[:, :1])

    with pytest.raises(ValueError, match="residual must have the shape"):
        torch.vmap(bad)(torch.randn(3, 2, 4, 5, device=device))


def test_a_meta_parameter_beside_a_real_input():
    x, unloaded = torch.randn(2, 4, 5), torch.ones(4, device="meta")
    for call in (
        lambda: functional.group_norm(x, 2, unloaded),
        lambda: functional.batch_norm(x, unloaded, unloaded),
        lambda: functional.weight_norm(x, unloaded, 1),
    ):
        with pytest.raises(ValueError, match="only some are on meta"):
            call()


def test_out_of_memory_has_its_own_type(device):
    huge = torch.zeros(1, 1, 1, device=device).expand(2**15, 2**15, 2**16)
    with pytest.raises(torch.OutOfMemoryError):
        functional.instance_norm(huge)
    assert functional.instance_norm(huge[:1, :1, :2]).tolist() == [[[0, 0]]]


@pytest.mark.gpu
@pytest.mark.parametrize("plan", ["fastest", "rows,vectors=2", "tile_batches=x"])
def test_unknown_plan(monkeypatch, plan):
    monkeypatch.setenv("RIDGELINE_PLAN", plan)
    with pytest.raises(ValueError, match="RIDGELINE_PLAN"):
        functional.instance_norm(torch.randn(2, 4, 5, device="cuda"))
