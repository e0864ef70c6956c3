"""Inputs that have broken other libraries."""

import math

import pytest
import torch

import ridgeline
from norm_oracle import (
    DTYPES,
    KINDS,
    LAYOUTS,
    Case,
    assert_matches,
    formula,
    in_layout,
    laid_out,
    norm,
)
from ridgeline import functional

every_kind = pytest.mark.parametrize("kind", KINDS)
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.mark.parametrize(
    ("kind", "shape", "memory_format"),
    [
        ("instance", (20, 100, 35, 45), torch.channels_last),
        ("batch", (2, 3, 4, 4, 4), torch.channels_last_3d),
    ],
)
def test_channels_last_stays_channels_last(device, kind, shape, memory_format):
    x = torch.randn(shape, device=device).to(memory_format=memory_format).requires_grad_()
    y = norm(x, kind)
    (dx,) = torch.autograd.grad(y, x, torch.randn(shape, device=device))
    assert y.is_contiguous(memory_format=memory_format)
    assert dx.is_contiguous(memory_format=memory_format)


@every_kind
def test_gradient_in_another_layout(planned_device, kind):
    def arrange(name, tensor):
        return laid_out(tensor, "last") if name == "grad" else tensor

    Case(kind, (3, 70, 9, 11), groups=7, activation="relu").check(planned_device, arrange)


@every_kind
def test_broadcast_gradient(planned_device, kind):
    x = torch.randn(3, 6, 50, device=planned_device, requires_grad=True)
    (dx,) = torch.autograd.grad(norm(x, kind, 2, activation="gelu").sum(), x)
    (expected,) = torch.autograd.grad(torch.nn.functional.gelu(formula(x, kind, 2)).sum(), x)
    assert_matches(dx, expected.double())


def free_bytes(device):
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    with open("/proc/meminfo") as info:
        return next(int(line.split()[1]) * 1024 for line in info if "MemAvailable" in line)


@pytest.mark.parametrize("layout", ["last", "first"])
@pytest.mark.slow
def test_past_element_two_to_the_31(device, layout):
    if free_bytes(device) < 17e9:
        pytest.skip("needs 17 GB of memory")
    # A repeated band has the statistics, and so the results, of the band alone.
    band = (torch.randn(1, 128, 7, 1200, device=device) * 2 + 1).bfloat16()
    order = (0, 2, 3, 4, 1) if layout == "last" else range(5)
    x = torch.empty_permuted((1, 128, 2304, 7, 1200), list(order), dtype=band.dtype, device=device)
    x = x.copy_(band.unsqueeze(2)).flatten(2, 3).requires_grad_()
    assert x.shape == (1, 128, 16128, 1200)

    y = functional.group_norm(x, 32, activation="silu")
    (dx,) = torch.autograd.grad(y, x, x.detach())
    exact = band.double().requires_grad_()
    expected = torch.nn.functional.silu(formula(exact, "group", 32))
    (expected_dx,) = torch.autograd.grad(expected, exact, band.double())
    for start in (0, 7 * 2000, 16128 - 7):
        assert_matches(y.detach()[:, :, start : start + 7], expected.detach())
        assert_matches(dx[:, :, start : start + 7], expected_dx)


@every_layout
@every_kind
def test_float16_squares_do_not_overflow(planned_device, kind, layout):
    signs = torch.tensor([1.0, -1.0], device=planned_device).repeat(64).view(1, 2, 4, 4, 4).half()
    assert torch.equal(norm(laid_out(512 * signs, layout), kind, 2), signs)


@every_layout
@every_kind
def test_large_mean_small_deviation(planned_device, kind, layout):
    x = laid_out(100 + 0.01 * torch.randn(2, 32, 64, 64, device=planned_device), layout)
    assert (norm(x, kind, 8) - formula(x, kind, 8)).abs().max() < 0.005


@every_layout
def test_outlier_as_the_first_value(planned_device, layout):
    x = 100 + 0.01 * torch.randn(2, 8, 100_000, device=planned_device)
    x[:, :, 0] = 0
    assert_matches(norm(laid_out(x, layout), "instance"), formula(x, "instance"))


@pytest.mark.parametrize("layout", ["first", "last"])
def test_very_many_values_in_a_group(isa_device, layout):
    x = laid_out(torch.rand(1, 8, 4_750_000, device=isa_device), layout)
    assert_matches(norm(x, "group", 1), formula(x, "group", 1))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@every_layout
@every_kind
def test_constant_input_gives_exactly_the_bias(planned_device, kind, layout, dtype):
    x = laid_out(torch.full((3, 6, 37, 41), 1234.567, dtype=dtype, device=planned_device), layout)
    weight, bias = torch.randn(2, 6, device=planned_device).to(dtype)
    assert torch.equal(norm(x, kind, 2, weight, bias), bias.view(6, 1, 1).expand_as(x))


@every_kind
def test_float16_sums_of_positive_values(planned_device, kind):
    x, dy = (
        laid_out(torch.rand(16, 3, 224, 224, device=planned_device).half(), "last")
        for _ in range(2)
    )
    leaves = [x, *torch.rand(2, 3, device=planned_device)]
    exact = [leaf.double().requires_grad_() for leaf in leaves]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    found = torch.autograd.grad(norm(x, kind, 3, *leaves[1:]), leaves, dy)
    expected = torch.autograd.grad(formula(exact[0], kind, 3, *exact[1:]), exact, dy.double())
    assert_matches(found[0], expected[0])
    assert_matches(found[2], expected[2])
    # The weight's terms cancel, but the rounding of the float32 mean is the same in all of them.
    mean_error = 2 * torch.finfo(torch.float32).eps * exact[0].mean() / exact[0].std()
    assert ((found[1] - expected[1]).abs() <= mean_error * expected[2]).all()


@pytest.mark.parametrize("shape", [(0, 3, 10), (2, 3, 0)])
@every_kind
def test_empty_input(planned_device, kind, shape):
    x, residual = torch.empty(2, *shape, device=planned_device).requires_grad_()
    weight, bias = torch.ones(2, 3, device=planned_device, requires_grad=True)
    running = torch.full((2, 3), 0.5, device=planned_device)
    y = norm(x, kind, 3, weight, bias, tuple(running), activation="relu", residual=residual)
    dx, dw, db = torch.autograd.grad(y.sum(), (x, weight, bias))
    assert y.shape == dx.shape == shape
    assert dw.tolist() == db.tolist() == [0, 0, 0]
    assert (running == 0.5).all()


def test_empty_batch_is_not_counted(device):
    layer = ridgeline.nn.BatchNorm1d(3).to(device)
    layer(torch.empty(0, 3, 10, device=device))
    assert layer.num_batches_tracked == 0


def test_one_value_per_statistic(planned_device):
    x = torch.randn(2, 3, 1, 1, device=planned_device)
    with pytest.raises(ValueError, match="input must have more than 1 spatial element"):
        norm(x, "instance")
    with pytest.raises(ValueError, match="input must have more than 1 value per channel"):
        norm(x[:1], "batch")
    bias = torch.randn(3, device=planned_device)
    assert torch.equal(norm(x, "group", 3, bias=bias), bias.view(3, 1, 1).expand_as(x))


@pytest.mark.parametrize("name", ["BatchNorm2d", "InstanceNorm2d"])
def test_backward_in_evaluation(planned_device, name):
    layer = getattr(ridgeline.nn, name)(4, affine=True, track_running_stats=True).to(planned_device)
    torch.nn.init.normal_(layer.weight)
    x, dy = torch.randn(2, 3, 4, 5, 6, device=planned_device)
    layer(x * 3)
    expected = dy * (layer.weight.double() / (layer.running_var + layer.eps).sqrt()).view(4, 1, 1)
    x[0, 0, 0, 0] = math.inf
    y = layer.eval()(x.requires_grad_())
    for _ in range(2):
        assert_matches(torch.autograd.grad(y, x, dy, retain_graph=True)[0], expected.detach())
        layer.train()(dy * 5)  # moves the running statistics under the pending backward


def test_running_variance_is_unbiased(planned_device):
    mean, var = torch.zeros(2, 1, device=planned_device)
    x = torch.tensor([[1.0], [2.0], [3.0], [4.0]], device=planned_device)
    functional.batch_norm(x, mean, var, training=True, momentum=1.0)
    assert (mean.item(), var.item()) == pytest.approx((2.5, 5 / 3))


def test_instance_statistics_are_averaged_over_samples(planned_device):
    mean, var = torch.zeros(2, 1, device=planned_device)
    x = torch.tensor([[[1.0, 2, 3, 4]], [[10, 20, 30, 40]]], device=planned_device)
    functional.instance_norm(x, mean, var, momentum=1.0)
    assert (mean.item(), var.item()) == pytest.approx((13.75, 505 / 6))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu", "gelu"])
@every_kind
def test_nan_spreads_to_its_statistic_only(planned_device, kind, activation, poison):
    x = torch.randn(3, 8, 45, device=planned_device)
    x[1, 2, 7] = poison
    for layout in LAYOUTS:
        y = norm(laid_out(x, layout), kind, 4, activation=activation)
        assert torch.equal(y.isnan(), formula(x, kind, 4).isnan())


@every_kind
def test_zero_eps_and_large_magnitudes(planned_device, kind):
    for scale in (1e-12, 1e15):
        x = in_layout("last")("input", torch.randn(2, 8, 500, device=planned_device) * scale)
        assert_matches(norm(x, kind, 2, eps=0), formula(x, kind, 2, eps=0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_conversions_of_every_16_bit_value(isa_device, dtype):
    device = isa_device
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype).view(1, 1, -1)
    mean, var = torch.zeros(1, device=device), torch.ones(1, device=device)
    for factor in (1.0, 1.5, 0.3, 2.0**-9):
        y = functional.batch_norm(x, mean, var, var * factor, eps=0)
        torch.testing.assert_close(
            y, (x.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True
        )
