"""Layer and RMS norm against float64, at the sizes and layouts where the kernels change."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from norm_oracle import ACTIVATIONS, DTYPES, assert_matches, in_layout, laid_out, placed
from row_oracle import EPS, KINDS, LARGE, PARAMETERS, RowCase, row_norm, standardised

F16, BF16, F32, F64 = DTYPES
every_kind = pytest.mark.parametrize("kind", KINDS)


def large_in(layout):
    return lambda name, tensor: laid_out(tensor, layout) if name in LARGE else tensor


@every_kind
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_widths(isa_device, kind, dtype):
    for width in (
        1,
        2,
        7,
        8,
        24,
        96,
        100,
        128,
        768,
        1280,
        4096,
        4099,
        12288,
        16384,
        16392,
        100_008,
    ):
        RowCase(kind, (3 if width > 2000 else 37, width), dtype).check(isa_device)


@every_kind
def test_many_rows(device, kind):
    """A block then takes several tiles, through each of its stages."""
    rows = 300_000 if device == "cuda" else 3000
    for width, dtype in ((24, BF16), (96, F32), (1024, F16), (5, F32)):
        case = RowCase(kind, (rows * 24 // max(width, 24) + 1, width), dtype, parameters=PARAMETERS)
        case.check(device)
        case.parameters, case.add, case.return_sum = ("weight",), dtype, True
        case.check(device)
    RowCase(kind, (3, 24, rows // 3), BF16, dim=1, activation="silu").check(device)


@every_kind
@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_across_channels(isa_device, kind, layout, dtype):
    for shape in ((2, 96, 8, 12), (3, 5, 7, 7), (1, 40, 3, 4, 34), (2, 770, 16), (2, 3000, 8)):
        case = RowCase(kind, shape, dtype, dim=1, parameters=PARAMETERS, activation="silu")
        case.check(isa_device, in_layout(layout))


@pytest.mark.parametrize("dim", [None, 1])
def test_every_mix_of_dtypes(device, dim):
    for dtype, add, out, small in itertools.product(*[(F16, BF16, F32)] * 3, (BF16, F32)):
        case = RowCase("layer", (3, 48, 40), dtype, dim, parameter_dtype=small, out_dtype=out)
        case.check(device)
        case.add, case.return_sum, case.parameters = add, True, PARAMETERS
        case.check(device)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dim", [None, 1])
def test_modulation_and_activations(isa_device, activation, dim):
    by_sample = (3, 1, 40) if dim is None else (3, 24, 1)
    for modulation, dtype in itertools.product((by_sample, (3, 24, 40)), (BF16, F32)):
        shapes = {"scale": modulation, "shift": modulation, "activation": activation}
        RowCase("layer", (3, 24, 40), dtype, dim, weight_offset=1, **shapes).check(isa_device)


@pytest.mark.parametrize(
    ("scale", "shift"),
    [((16,), None), (None, (5, 16)), ((3, 1, 1), (1, 5, 16)), ((), (3, 5, 1)), ((1, 5, 16), None)],
)
def test_modulation_broadcasts(device, scale, shift):
    RowCase("rms", (3, 5, 16), scale=scale, shift=shift).check(device)


@st.composite
def cases(draw):
    sizes = st.sampled_from([1, 2, 3, 8, 16, 24])
    shape = tuple(
        draw(st.lists(sizes, min_size=1, max_size=5).filter(lambda s: math.prod(s) < 2e4))
    )
    dim = draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    dtype = draw(st.sampled_from(DTYPES))
    dtypes = st.none() | st.sampled_from([F64] if dtype == F64 else DTYPES[:3])
    case = RowCase(
        draw(st.sampled_from(KINDS)),
        shape,
        dtype,
        dim,
        draw(st.integers(1, len(shape))),
        tuple(draw(st.sets(st.sampled_from(PARAMETERS)).map(sorted))),
        parameter_dtype=draw(dtypes),
        add=draw(dtypes),
        return_sum=draw(st.booleans()),
        weight_offset=draw(st.sampled_from([0.0, 1.0])),
        activation=draw(st.sampled_from(list(ACTIVATIONS))),
        out_dtype=draw(dtypes),
        frozen=tuple(draw(st.sets(st.sampled_from(["input", "add", "scale", *PARAMETERS])))),
    )
    modulation = [n if a in case.axes or draw(st.booleans()) else 1 for a, n in enumerate(shape)]
    case.scale, case.shift = (draw(st.sampled_from([None, tuple(modulation)])) for _ in range(2))
    return case


@settings(max_examples=250)
@given(cases(), st.randoms(use_true_random=False), st.sampled_from([0, 0.3, 1]))
def test_any_arguments_and_strides(device, case, random, disorder):
    def arrange(name, tensor):
        if random.random() >= disorder:
            return tensor
        order = random.sample(range(tensor.dim()), tensor.dim())
        steps = [random.choice([1, 1, 1, 2]) for _ in order]
        return placed(tensor, order, steps, random.choice([0, 0, 1, 8]))

    torch.manual_seed(0)
    case.check(device, arrange)


VIEWS = {
    "transposed heads": lambda x: x.view(2, 6, 4, 48).transpose(1, 2),
    "a chunk": lambda x: x.view(2, 6, 192).chunk(3, -1)[1],
    "the heads of a chunk": lambda x: x.view(2, 6, 3, 2, 32).permute(2, 0, 3, 1, 4)[1],
    "moved channels": lambda x: x.view(2, 12, 8, 12).movedim(1, -1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(device, view):
    x = VIEWS[view](torch.randn(2304, device=device)).requires_grad_()
    ones = [1] * (x.dim() - 2)
    scale, shift = torch.randn(2, *ones, 2 * x.shape[-1], device=device).chunk(2, -1)
    y = row_norm("rms", x, x.shape[-1], scale=scale, shift=shift)
    assert_matches(
        y.detach(), standardised(x.double(), "rms", [-1]).detach() * (1 + scale.double()) + shift
    )


@pytest.mark.parametrize("dim", [None, 1])
def test_a_large_mean(isa_device, dim):
    x = torch.randn(4, 768, 768, device=isa_device) + 1e4
    expected = standardised(x.double(), "layer", [dim or -1])
    # The mean is kept in float32, whose values lie 0.001 apart there.
    torch.testing.assert_close(
        row_norm("layer", x, 768, dim=dim).double(), expected, rtol=0, atol=6e-4
    )


@pytest.mark.parametrize("dim", [None, 1])
@pytest.mark.parametrize("width", [7, 96, 3000])
def test_a_row_of_equal_values_gives_the_bias(isa_device, dim, width):
    x = torch.full((2, width, 8) if dim else (2, 8, width), 1000.1, device=isa_device)
    assert_matches(row_norm("layer", x, width, dim=dim), torch.zeros_like(x).double())


@every_kind
@pytest.mark.parametrize("dim", [None, 1])
def test_float16_near_its_limit_and_a_zero_row(isa_device, kind, dim):
    x = (torch.rand(2, 64, 64, device=isa_device) * 2 - 1).mul(65504).half()
    x[1] = 0
    x.requires_grad_()
    exact = x.detach().double().requires_grad_()
    found, expected = row_norm(kind, x, 64, dim=dim), standardised(exact, kind, [dim or -1])
    grad = torch.randn_like(found)
    found.backward(grad)
    expected.backward(grad.double())
    assert_matches(found.detach(), expected.detach())
    assert_matches(x.grad[0], exact.grad[0])
    assert_matches(x.grad[1], exact.grad[1], terms=EPS**-0.5)


@every_kind
def test_a_nan_stays_in_its_row(isa_device, kind):
    x = torch.randn(9, 24, device=isa_device)
    x[4, 3] = math.nan
    assert row_norm(kind, x, 24).isnan().sum(1).tolist() == [0] * 4 + [24] + [0] * 4


@every_kind
@pytest.mark.parametrize("shape", [(0, 3, 8), (3, 0, 8), (2, 3, 0)])
def test_an_empty_input_gives_zero_gradients(device, kind, shape):
    modulation = (shape[0], 1, shape[2])
    case = RowCase(kind, shape, parameters=PARAMETERS, add=F32, scale=modulation, shift=modulation)
    operands = [t.requires_grad_() for t in case.operands(device).values()]
    [output] = case.run(dict(zip(case.operands(device), operands, strict=True)))
    assert output.shape == shape
    for operand, gradient in zip(
        operands, torch.autograd.grad(output.sum(), operands), strict=True
    ):
        assert torch.equal(gradient, torch.zeros_like(operand))


def test_an_empty_input_of_many_permuted_axes(device):
    shift = torch.randn(1, 1, 1, 1, 5, 8, device=device, requires_grad=True)
    for order in itertools.permutations(range(5)):
        x = torch.empty_permuted((0, 2, 3, 4, 5, 8), (*order, 5), device=device)
        output = row_norm("layer", x, 8, shift=shift)
        torch.full_like(shift, math.nan)  # its memory is likely to be the gradient's
        assert not torch.autograd.grad(output, shift, torch.empty(x.shape, device=device))[0].any()


@pytest.mark.parametrize("dim", [None, 1])
def test_the_same_bits_every_run_and_on_any_number_of_threads(device, dim):
    case = RowCase("layer", (16, 256, 256), F32, dim, parameters=PARAMETERS)
    operands = {name: t.requires_grad_() for name, t in case.operands(device).items()}
    grad, threads, runs = torch.randn(case.shape, device=device), torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            [output] = case.run(operands)
            runs.append([output, *torch.autograd.grad(output, list(operands.values()), grad)])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(runs[1:], runs[:2], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [None, 1])
def test_more_than_2_to_the_31_elements(dim):
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB")
    x = torch.randn(1, 128, 128, dtype=BF16, device="cuda").repeat(2**17 + 8, 1, 1).requires_grad_()
    y = row_norm("layer", x, 128, dim=dim)
    [gradient] = torch.autograd.grad(y, x, x.detach().flip(1))
    assert_matches(y[0].detach(), standardised(x[:1].detach().double(), "layer", [dim or -1])[0])
    assert torch.equal(y[-1], y[0])
    assert torch.equal(gradient[-1], gradient[0])
