"""What only the CPU has: instruction sets, its own ways to cut work, threads and huge pages."""

import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from norm_oracle import KINDS, LAYOUTS, Case, assert_matches, formula, in_layout, laid_out, norm
from ridgeline import functional, sparse
from sparse_oracle import DTYPES, algorithms, two_four, values

CUTS = [
    ((2, 3, 5505), 3),  # folded rows, and a last share that is part of one row
    ((1, 127, 1031), 1),  # a fold over several strips, whose last row reaches only the first
    ((2, 1030, 140), 5),  # groups that straddle strips
    ((130, 35, 15), 7),  # short runs as columns
    ((700, 3, 49), 1),  # several runs in a piece, and several pieces
    ((3, 2, 16385), 2),  # a segment of one element
    ((1, 2, 600_000), 1),  # a statistic for all threads together
]


@pytest.mark.parametrize(("shape", "groups"), CUTS, ids=str)
def test_every_way_to_cut(every_isa, shape, groups):
    for kind, layout in itertools.product(KINDS, LAYOUTS):
        dtype = torch.bfloat16 if kind == "batch" else torch.float32
        Case(kind, shape, dtype, groups, "relu", residual=True).check("cpu", in_layout(layout))


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("shape", [(1, 2, 16384), (1, 2, 100_000), (334, 2, 49)], ids=str)
def test_rounding_does_not_add_up_over_equal_values(every_isa, shape, layout):
    """A padded image: the zeros put the first centre almost three deviations from the mean."""
    samples, channels, run = shape
    for zeros, level in itertools.product((1792, 2048), (0.7, 0.9, 1.3)):
        x = torch.full((channels, samples * run), level)
        x[:, :zeros] = 0
        x = laid_out(x.view(channels, samples, run).transpose(0, 1), layout)
        bias = torch.zeros(channels, requires_grad=True)
        y = norm(x, "batch", bias=bias)
        assert_matches(y, formula(x, "batch"))
        (total,) = torch.autograd.grad(y, bias, torch.full_like(y, 0.1))
        assert total.tolist() == pytest.approx([0.1 * samples * run] * channels, rel=2e-6)


def assert_same_on_any_threads(run):
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = run()
        for count in (2, 3, 16):
            torch.set_num_threads(count)
            assert all(map(torch.equal, alone, run())), count
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(("shape", "groups"), CUTS, ids=str)
def test_norms_do_not_depend_on_the_threads(every_isa, shape, groups):
    weight = torch.randn(shape[1], requires_grad=True)
    inputs = [laid_out(torch.randn(shape), layout).requires_grad_() for layout in LAYOUTS]

    def run():
        results = []
        for kind, x in itertools.product(KINDS, inputs):
            y = norm(x, kind, groups, weight, activation="relu", residual=-x.detach())
            results += [y, *torch.autograd.grad(y, (x, weight), x.detach())]
        y = functional.weight_norm(inputs[0], weight.view(1, -1, 1), 1)
        return [*results, y, *torch.autograd.grad(y, (inputs[0], weight), inputs[0].detach())]

    assert_same_on_any_threads(run)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products_do_not_depend_on_the_threads(every_isa, dtype):
    a = sparse.compress(two_four(300, 520, dtype, "cpu"))
    b = values((520, 70), dtype, "cpu")
    assert_same_on_any_threads(
        lambda: [sparse.matmul(a, b, out_dtype=torch.float32, alg_id=i) for i in algorithms(a)]
    )


def activate(z, activation):
    """The activation alone, and its derivative."""
    z = z.clone().view(1, 1, -1).requires_grad_()
    y = functional.batch_norm(z, torch.zeros(1), torch.ones(1), eps=0, activation=activation)
    return y.detach().flatten(), torch.autograd.grad(y, z, torch.ones_like(y))[0].flatten()


@pytest.mark.parametrize(("activation", "reach"), [("silu", 80), ("gelu", 12)])
def test_smooth_activations_keep_their_digits_in_the_tails(every_isa, activation, reach):
    z = torch.cat([torch.linspace(-reach, reach, 200_001), torch.logspace(-30, 0, 100)])
    exact = z.double().requires_grad_()
    gate = exact.sigmoid() if activation == "silu" else torch.erfc(exact / -math.sqrt(2)) / 2
    (slope,) = torch.autograd.grad((exact * gate).sum(), exact)
    found, found_slope = activate(z, activation)
    # The bell's exponent is rounded, and exp turns that into a relative error.
    growth = 1 + exact.square() / 2 * (exact < 0) * (activation == "gelu")
    assert ((found - exact * gate).abs() <= 5e-7 * growth * (exact * gate).abs()).all()
    assert (found_slope - slope).abs().max() < (2e-6 if activation == "silu" else 4e-7)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_smooth_activations_saturate(every_isa, activation):
    z = torch.tensor([200.0, 1e10, 1e30, 3e38])
    found, slope = activate(torch.cat([z, -z]), activation)
    assert found.tolist() == [*z.tolist(), 0, 0, 0, 0]
    assert slope.tolist() == [1, 1, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("length", [1, 4, 16, 33])
def test_outliers_as_the_first_values(every_isa, layout, length):
    x = 100 + 0.01 * torch.randn(2, 8, 20_000)
    x[:, :, :length] = 0
    assert_matches(norm(laid_out(x, layout), "instance"), formula(x, "instance"))


def test_an_unknown_instruction_set_writes_nothing(monkeypatch):
    weight = sparse.compress(two_four(4, 4, torch.float32, "cpu"))
    x, (mean, var) = torch.randn(4, 4), torch.ones(2, 4)
    monkeypatch.setenv("RIDGELINE_CPU_ISA", "mmx")
    for call in (
        lambda: functional.batch_norm(x, mean, var, training=True),
        lambda: functional.weight_norm(x, var.view(4, 1), 0),
        lambda: sparse.linear(x, weight),
    ):
        with pytest.raises(ValueError, match="must be baseline, avx2 or avx512, got 'mmx'"):
            call()
    assert mean.tolist() == var.tolist() == [1] * 4


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages"
)
@pytest.mark.parametrize("setting", [None, "0"])
def test_large_results_ask_for_huge_pages_unless_refused(setting):
    code = """
import re, torch, ridgeline
y = ridgeline.functional.instance_norm(torch.ones(1, 16, 1 << 20))
maps = re.findall(r"(?ms)^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", open("/proc/self/smaps").read())
middle = y.data_ptr() + y.nbytes // 2
print(*("hg" in flags for start, end, flags in maps if int(start, 16) <= middle < int(end, 16)))
"""
    environment = {k: v for k, v in os.environ.items() if k != "THP_MEM_ALLOC_ENABLE"}
    environment |= {"THP_MEM_ALLOC_ENABLE": setting} if setting else {}
    shown = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert shown.strip() == str(setting is None)
