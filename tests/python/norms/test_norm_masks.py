"""A masked norm equals the valid values normalised without their padding."""

import copy
import itertools
import math

import pytest
import torch
from torch import nn

import ridgeline
from norm_oracle import (
    ACTIVATIONS,
    DTYPES,
    KINDS,
    LAYOUTS,
    assert_matches,
    by_channel,
    formula,
    laid_out,
    moments,
    norm,
)

GROUPS = 3


def valid_parts(kind, mask):
    """For each statistic's samples, a function that takes their valid values as (1, C, values)."""
    samples = torch.arange(len(mask), device=mask.device).reshape(-1, *[1] * (mask.dim() - 2))
    masks = (
        [mask[:, 0]] if kind == "batch" else [mask[:, 0] & (samples == n) for n in range(len(mask))]
    )
    return [each for each in masks if each.any()]


def without_padding(kind, mask, tensors, activation, frozen=None):
    """The output, and the mean and unbiased variance of each part. Padding is never read."""
    x = tensors["input"]
    output, statistics = torch.zeros_like(x).movedim(1, -1), []
    for part in valid_parts(kind, mask.expand(len(x), 1, *x.shape[2:])):
        values, residual = (
            None if t is None else t.movedim(1, -1)[part].T[None]
            for t in (x, tensors.get("residual"))
        )
        if "input_bias" in tensors:
            values = values + by_channel(tensors["input_bias"], values)
        z = formula(values, kind, GROUPS, tensors["weight"], tensors["bias"], residual, frozen)
        y = ACTIVATIONS[activation](z)
        if "negative_slope" in tensors:
            y = torch.where(z > 0, z, z * by_channel(tensors["negative_slope"], z))
        output = output.index_put((part,), y[0].T)
        mean, var = moments(values.detach(), kind)
        count = values.shape[2]
        statistics.append(torch.cat([mean, var * count / max(count - 1, 1)]))
    return output.movedim(-1, 1), statistics


def ragged_mask(shape, device):
    """With holes, and with a first sample that is all padding."""
    mask = torch.rand(shape[0], 1, *shape[2:], device=device) < 0.7
    mask[0] = False
    mask[1].flatten()[mask[1].numel() // 2 + 1 :] = False
    return mask


def check(
    device,
    kind,
    shape,
    dtype,
    layout,
    activation=None,
    extras=(),
    training=True,
    mask=None,
    run=norm,
):
    mask = ragged_mask(shape, device) if mask is None else mask
    wide = torch.promote_types(dtype, torch.float32)

    def large(mean=0.0):
        values = torch.randn(shape, device=device) + mean
        return laid_out(torch.where(mask, values, math.nan).to(dtype), layout)

    given = {"input": large(3.0)}
    for name in ("weight", "bias", *extras):
        given[name] = (
            large() if name == "residual" else torch.randn(shape[1], dtype=wide, device=device)
        )
    exact = {name: t.double().clone().requires_grad_() for name, t in given.items()}
    running = [torch.rand(shape[1], dtype=wide, device=device) + 1 for _ in range(2)]
    before = torch.stack(running).double()
    expected, statistics = without_padding(
        kind, mask, exact, activation, None if training else tuple(before)
    )

    x, *others = (t.requires_grad_() for t in given.values())
    options = {"negative_slope": 0.2} | dict(zip(list(given)[1:], others, strict=True))
    y = run(
        x,
        kind,
        GROUPS,
        running=running,
        training=training,
        activation=activation,
        mask=mask,
        **options,
    )
    what = f"{kind} {shape} {dtype} {layout} {activation} {extras} {training}"
    assert_matches(y.detach(), expected.detach(), what, 4)
    assert not y.masked_select(~mask).any(), what
    if kind != "group":
        if training and statistics:
            before = 0.9 * before + 0.1 * torch.stack(statistics).mean(0)
        assert_matches(torch.stack(running), before, what)

    # Where the output is within rounding of a kink, either side is right.
    near_kink = (expected.abs() < 1e-3) & (activation in ("relu", "leaky_relu")) & mask
    dy = large().masked_fill_(near_kink, 0)
    found = torch.autograd.grad(y, list(given.values()), dy)
    wanted = [torch.zeros_like(t) for t in exact.values()]
    if statistics:
        wanted = torch.autograd.grad(expected, list(exact.values()), dy.double())
    for name, ours, theirs in zip(given, found, wanted, strict=True):
        terms = 4 if ours.shape == shape else 4 * math.sqrt(x.numel() / shape[1])
        assert_matches(ours, theirs, f"{name} gradient of {what}", terms)
        assert ours.shape != shape or not ours.masked_select(~mask).any(), what


FUSIONS = [
    (None, ()),
    ("leaky_relu", ("residual",)),
    ("silu", ("input_bias",)),
    ("leaky_relu", ("negative_slope", "input_bias", "residual")),
    ("gelu", ("residual",)),
    ("relu", ()),
    ("leaky_relu", ()),
    ("silu", ()),
]


@pytest.mark.parametrize("kind", KINDS)
def test_layouts_dtypes_and_fusions(planned_device, kind):
    fusions = itertools.cycle(FUSIONS)
    # Whole packs, runs that end within one, and samples that do.
    shapes = ((8, 24, 6, 12), (17, 24, 37), (3, 9, 7, 13))
    for shape, dtype, layout in itertools.product(shapes, DTYPES, LAYOUTS):
        check(planned_device, kind, shape, dtype, layout, *next(fusions))


@pytest.mark.parametrize("kind", ["instance", "batch"])
def test_running_statistics_in_evaluation(planned_device, kind):
    for layout, fusion in itertools.product(LAYOUTS, FUSIONS[:4]):
        check(planned_device, kind, (3, 24, 45), torch.float32, layout, *fusion, training=False)


@pytest.mark.parametrize("kind", KINDS)
def test_shapes_that_need_many_blocks(planned_device, kind):
    for shape, layout in itertools.product(((3, 6, 40001), (4, 96, 30, 31)), ("first", "last")):
        for fusion in (FUSIONS[1], FUSIONS[5]):
            check(planned_device, kind, shape, torch.float16, layout, *fusion)


@pytest.mark.parametrize("kind", KINDS)
def test_masks_that_broadcast_or_are_strided(isa_device, kind):
    shape = (4, 48, 5, 22)
    masks = [
        torch.arange(math.prod(s), device=isa_device).reshape(s) % 3 != 1
        for s in ((), (22,), (5, 1), (4, 1, 1, 1), (1, 1, 5, 22), (4, 1, 1, 22))
    ]
    masks.append(ragged_mask((4, 6, 22, 10), isa_device)[..., ::2].transpose(2, 3))
    for mask, layout in itertools.product(
        masks, (*LAYOUTS, [0, 2, 1, 3], [2, 0, 3, 1], [2, 3, 0, 1])
    ):
        check(isa_device, kind, shape, torch.float32, layout, mask=mask)


def test_no_spatial_axes_and_one_channel(isa_device):
    for kind, layout in itertools.product(("batch", "group"), ("first", "chwn")):
        check(isa_device, kind, (33, 48), torch.float32, layout)
    for kind in ("batch", "instance"):
        check(isa_device, kind, (5, 1, 77), torch.float32, "first")


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_valid(device, kind):
    nothing = torch.zeros((), dtype=torch.bool, device=device)
    for layout in LAYOUTS:
        check(device, kind, (3, 6, 40), torch.float32, layout, *FUSIONS[3], mask=nothing)
    x = torch.randn(2, 6, 9, device=device)
    weight = torch.ones(6, device=device, requires_grad=True)
    norm(x, kind, GROUPS, weight, mask=nothing, eps=0.0).sum().backward()
    assert weight.grad.tolist() == [0] * 6


@pytest.mark.parametrize("layout", ["first", "last"])
def test_far_from_zero_behind_padding(planned_device, layout):
    """The sums' centre must be a valid value, and not the zero that stands in for the first."""
    mask = torch.arange(3000, device=planned_device) >= 70
    x = laid_out((torch.randn(2, 8, 3000, device=planned_device) + 1e4) * mask, layout)
    found = norm(x, "instance", mask=mask)[..., 70:]
    torch.testing.assert_close(found.double(), formula(x[..., 70:], "instance"), rtol=0, atol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_compiled_and_transformed(device, kind):
    def in_plain_ops(*arguments, **options):
        with torch.autograd.forward_ad.dual_level():
            return norm(*arguments, **options)

    torch.compiler.reset()
    compiled = torch.compile(norm, backend="aot_eager", fullgraph=True)
    for run in (compiled, in_plain_ops):
        check(device, kind, (4, 6, 21), torch.float64, "last", *FUSIONS[3], run=run)


@pytest.mark.parametrize("kind", KINDS)
def test_second_derivatives(kind):
    mask = ragged_mask((3, 6, 7), "cpu")
    shapes = ((3, 6, 7), (6,), (3, 6, 7))
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def run(x, weight, residual):
        return norm(x, kind, GROUPS, weight, residual=residual, activation="leaky_relu", mask=mask)

    grad = torch.randn(3, 6, 7, dtype=torch.float64)
    plain = torch.autograd.grad(run(*tensors), tensors, grad, create_graph=True)
    torch.testing.assert_close(plain, torch.autograd.grad(run(*tensors), tensors, grad))
    assert torch.autograd.gradgradcheck(run, tensors, fast_mode=True)


class Speech(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(6, 6, 1), layer

    def forward(self, x, mask):
        return self.norm(self.conv(x), mask=mask).relu()


@pytest.mark.parametrize("momentum", [0.1, None])
def test_layers(device, momentum):
    x, mask = torch.randn(4, 6, 9).to(device, torch.float64), ragged_mask((4, 6, 9), device)
    model = Speech(ridgeline.nn.BatchNorm1d(6, momentum=momentum)).to(device, torch.float64)
    plain = Speech(nn.BatchNorm1d(6, momentum=momentum)).to(device, torch.float64)
    plain.load_state_dict(model.state_dict())
    models = [model, *(ridgeline.accelerate(copy.deepcopy(each)) for each in (model, plain))]
    models.append(torch.fx.symbolic_trace(copy.deepcopy(model)))
    for training in (True, True, False):
        expected = plain.train(training).norm(plain.conv(x).mT[mask[:, 0]]).relu()
        for each in models:
            with torch.set_grad_enabled(training):
                each.train(training)(x, torch.zeros_like(mask))  # which is no batch
                torch.testing.assert_close(each(x, mask).mT[mask[:, 0]], expected)
            torch.testing.assert_close(each.state_dict(), plain.state_dict())


def test_an_unbatched_instance(device):
    x, mask = torch.randn(6, 9, device=device), torch.arange(9, device=device) < 5
    found = ridgeline.nn.InstanceNorm1d(6)(x, mask=mask)
    torch.testing.assert_close(found[:, :5], nn.InstanceNorm1d(6)(x[:, :5]))


def test_inference_tracks_only_samples_with_values(device):
    layer = ridgeline.nn.InstanceNorm1d(6, track_running_stats=True, device=device)
    plain = nn.InstanceNorm1d(6, track_running_stats=True, device=device)
    x = torch.randn(3, 6, 9, device=device)
    mask = torch.arange(9, device=device) < torch.tensor([0, 5, 5], device=device)[:, None, None]
    with torch.no_grad():
        torch.testing.assert_close(layer(x, mask=mask)[1:, :, :5], plain(x[1:, :, :5]))
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.ones(2, 1, 5), TypeError, "mask must be a bool Tensor, got torch.float32"),
        ([True], TypeError, "mask must be a bool Tensor, got list"),
        (torch.ones(2, 5, dtype=torch.bool), ValueError, r"mask must have the shape \(2, 1, 5\)"),
        (torch.ones(2, 6, 5, dtype=torch.bool), ValueError, "mask must have the shape"),
        (torch.ones(1, 2, 1, 5, dtype=torch.bool), ValueError, "mask must have the shape"),
        (torch.ones(2, 1, 5, dtype=torch.bool).to_sparse(), TypeError, "mask must be a dense"),
        (torch.ones(5, dtype=torch.bool, device="meta"), ValueError, "on one device"),
    ],
)
def test_bad_masks_are_named(mask, error, message):
    layer = ridgeline.nn.BatchNorm1d(6)
    with pytest.raises(error, match=message):
        layer(torch.randn(2, 6, 5), mask=mask)
    assert layer.num_batches_tracked == 0
