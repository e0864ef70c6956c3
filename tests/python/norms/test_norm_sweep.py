"""Every dtype, layout, mode and fusion, on every plan, against float64."""

import itertools

import pytest
import torch

from norm_oracle import ACTIVATIONS, DTYPES, KINDS, LAYOUTS, Case, in_layout, norm


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_fusions_and_modes(planned_device, kind, layout, dtype):
    modes = [True] if kind == "group" else [True, False]
    # Whole packs throughout, then edge elements everywhere.
    for shape in ((8, 24, 6, 12), (3, 9, 7, 13)):
        for activation, residual, training in itertools.product(ACTIVATIONS, (False, True), modes):
            case = Case(kind, shape, dtype, 3, activation, residual, training)
            case.check(planned_device, in_layout(layout))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_parameters(planned_device, kind, dtype):
    forms = [None, "shared"] if kind == "batch" else [None, "shared", "per sample"]
    for parameters, layout in itertools.product(itertools.product(forms, forms), ("first", "last")):
        case = Case(
            kind, (3, 16, 40), dtype, 4, "silu", parameters=parameters, parameter_dtype=dtype
        )
        case.check(planned_device, in_layout(layout))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_input_bias_and_prelu(planned_device, kind, dtype):
    # Batch norm adds a bias per sample beforehand, which rounds to the input's dtype.
    per_sample = "shared" if kind == "batch" and dtype.itemsize == 2 else "per sample"
    modes = [True] if kind == "group" else [True, False]
    shapes = ((8, 24, 6, 12), (3, 9, 7, 13))
    for shape, layout, training in itertools.product(shapes, LAYOUTS, modes):
        for options in (
            {"activation": "silu", "input_bias": per_sample, "parameter_dtype": dtype},
            {"activation": "relu", "input_bias": "shared", "residual": True},
            {"activation": "leaky_relu", "slopes": (1,), "input_bias": "shared"},
            {"activation": "leaky_relu", "slopes": shape[1:2], "residual": True},
        ):
            case = Case(kind, shape, dtype, 3, training=training, **options)
            case.check(planned_device, in_layout(layout))


@pytest.mark.parametrize("wanted", ["input_bias", "negative_slope"])
@pytest.mark.parametrize("kind", KINDS)
def test_only_a_small_gradient(planned_device, kind, wanted):
    for layout, slopes in itertools.product(("first", "last"), (None, ())):
        options = {"wanted": (wanted,), "input_bias": "shared", "slopes": slopes}
        case = Case(kind, (2, 8, 48), groups=2, activation="leaky_relu", **options)
        case.check(planned_device, in_layout(layout))


@pytest.mark.parametrize("kind", KINDS)
def test_one_sample(planned_device, kind):
    """Its backward may write the parameters' gradients from the one kernel."""
    per_sample = "shared" if kind == "batch" else "per sample"
    for options, length in itertools.product(
        (
            {"activation": "relu", "residual": True},
            {"activation": "silu", "parameters": (per_sample, "shared"), "input_bias": per_sample},
            {"activation": "leaky_relu", "slopes": (6,), "input_bias": "shared"},
        ),
        (49, 3136),
    ):
        Case(kind, (1, 6, length), torch.float32, 6, **options).check(planned_device)


def test_style_with_running_statistics(planned_device):
    case = Case("instance", (3, 8, 20), training=False, parameters=("per sample", "per sample"))
    case.check(planned_device)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_subset_of_gradients(planned_device, kind, layout):
    names = ("input", "weight", "bias", "residual")
    for count, training in itertools.product(range(4), (True, kind == "group")):
        for wanted in itertools.combinations(names, count):
            case = Case(kind, (2, 8, 48), torch.float32, 2, "relu", True, training, wanted=wanted)
            case.check(planned_device, in_layout(layout))


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 4, 70001), 2),
        ((2, 6, 32, 32, 40), 3),
        ((5, 100, 35, 45), 10),
        ((2, 320, 8, 8, 8), 32),
        ((40, 1032, 3, 3), 8),
        ((300, 12, 7, 7), 4),
        ((1, 3, 211, 173), 1),
        ((2, 2, 2, 3, 2, 3, 2, 5), 2),
        ((700, 1, 130), 1),
    ],
    ids=str,
)
def test_shapes_that_need_many_blocks(planned_device, shape, groups):
    for kind, layout, dtype in itertools.product(KINDS, LAYOUTS, (torch.float16, torch.float32)):
        case = Case(kind, shape, dtype, groups, "leaky_relu", residual=dtype == torch.float16)
        if kind == "group" and dtype == torch.float32:
            case.input_bias, case.slopes = "per sample", shape[1:2]
        case.check(planned_device, in_layout(layout))


@pytest.mark.parametrize("kind", ["batch", "group"])
def test_no_spatial_axes(planned_device, kind):
    for layout in ("first", "chwn"):
        Case(kind, (33, 40), groups=4, activation="relu").check(planned_device, in_layout(layout))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_same_bits_every_time(planned_device, kind, layout):
    x = in_layout(layout)("input", torch.randn(4, 16, 9000, device=planned_device)).requires_grad_()
    weight = torch.randn(16, device=planned_device, requires_grad=True)

    def run():
        y = norm(x, kind, 4, weight, activation="silu")
        return y, *torch.autograd.grad(y, (x, weight), y.detach())

    first = run()
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert all(map(torch.equal, first, run()))
    finally:
        torch.set_num_threads(threads)
