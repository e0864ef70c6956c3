"""The weight norm functions against float64."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from norm_oracle import DTYPES, assert_matches, placed
from ridgeline import compat
from ridgeline.functional import weight_norm, weight_norm_many


def kept(shape, dim):
    axis = None if dim in (None, -1) else dim % len(shape)
    return [size if i == axis else 1 for i, size in enumerate(shape)]


def formula(v, g, dim, eps=0.0):
    v, shape = v.double(), kept(v.shape, dim)
    return g.double().reshape(shape) * v / (v.square().sum_to_size(shape).sqrt() + eps)


def draw(device, shape, dim, dtype=torch.float32, g_dtype=None):
    v = (torch.randn(shape, device=device) + 0.5).to(dtype)
    # As in a real layer, g is about the norm, so weights are about as large as v.
    size = math.sqrt(v.numel() / max(math.prod(kept(shape, dim)), 1))
    g = (size * (torch.rand(kept(shape, dim), device=device) + 0.5)).to(g_dtype or dtype)
    return v.requires_grad_(), g.requires_grad_()


def check(vs, gs, dims, eps=0.0, arrange=lambda grad: grad):
    found = weight_norm_many(vs, gs, dims, eps=eps)
    grads = [arrange(torch.randn_like(weight)) for weight in found]
    gradients = torch.autograd.grad(found, [*vs, *gs], grads)
    for i, (v, g, dim) in enumerate(zip(vs, gs, dims, strict=True)):
        exact = [tensor.detach().double().requires_grad_() for tensor in (v, g)]
        expected = formula(*exact, dim, eps)
        what = f"{tuple(v.shape)} {v.stride()} {v.dtype} dim {dim}"
        assert found[i].dtype == v.dtype
        assert found[i].stride() == torch.empty_like(v).stride()
        assert_matches(found[i].detach(), expected.detach(), what)
        # A short slice can be near zero by chance, which magnifies every rounding.
        norms = exact[0].square().sum_to_size(kept(v.shape, dim)).sqrt()
        gain = (g.reshape(norms.shape) / (norms + eps)).max().item()
        wanted = torch.autograd.grad(expected, exact, grads[i].double())
        for ours, theirs in zip(gradients[i :: len(vs)], wanted, strict=True):
            assert_matches(ours, theirs, f"gradient of {what}", max(gain, 1))


SHAPES = [(16, 8, 8), (3, 4), (40, 33, 7), (5, 4100), (300, 64, 3, 1), (7,), (3, 70000)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_axis(planned_device, dtype):
    for shape, g_dtype in itertools.product(SHAPES, {dtype, torch.float32}):
        for dim in (*range(len(shape)), None, -1, *[-2] * (len(shape) > 1)):
            v, g = draw(planned_device, shape, dim, dtype, g_dtype)
            check([v], [g], [dim], eps=0.0 if g_dtype == dtype else 0.25)


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2048, 1100), 0), ((2048, 1100), 1), ((90, 64, 400), 1), ((3000, 3001), None)],
)
def test_large(device, shape, dim):
    check(*([tensor] for tensor in draw(device, shape, dim)), [dim])


def test_hundreds_of_mixed_weights(device):
    shapes = itertools.cycle([*SHAPES[:-1], (64, 64, 3), (1, 32, 7), (600, 24)])
    specs = [
        (next(shapes), (0, None, 1, 0)[i % 4], DTYPES[2 if i % 7 else i % 4]) for i in range(330)
    ]
    specs = [(shape, 0 if len(shape) == 1 else dim, dtype) for shape, dim, dtype in specs]
    vs, gs = zip(*(draw(device, *spec) for spec in specs), strict=True)
    check(vs, gs, [dim for _, dim, _ in specs])
    assert len({weight.grad_fn for weight in weight_norm_many(vs, gs, [s[1] for s in specs])}) == 1


@pytest.mark.gpu
def test_hundreds_of_weights_take_a_few_launches():
    vs, gs = zip(*(draw("cuda", (16 + i, 32, 3), i % 3) for i in range(300)), strict=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        weights = weight_norm_many(vs, gs, [i % 3 for i in range(300)])
        torch.autograd.grad(weights, vs, [weight.detach() for weight in weights])
        torch.cuda.synchronize()
    assert sum("ridgeline" in event.name for event in profile.events() if event.device_time) == 6


@settings(max_examples=150)
@given(data=st.data())
def test_any_strides(device, data):
    def arrange(tensor):
        rank = tensor.dim()
        steps = [data.draw(st.sampled_from([1, 1, 1, 1, 2])) for _ in range(rank)]
        offset = data.draw(st.sampled_from([0, 0, 1]))
        return placed(tensor.detach(), data.draw(st.permutations(range(rank))), steps, offset)

    vs, gs, dims = [], [], []
    for _ in range(data.draw(st.sampled_from([1, 2, 9]))):
        shape = data.draw(st.lists(st.integers(1, 9) | st.just(32), min_size=1, max_size=3))
        dims.append(data.draw(st.sampled_from([*range(len(shape)), None])))
        v, g = draw(device, shape, dims[-1], data.draw(st.sampled_from(DTYPES)))
        vs.append(arrange(v).requires_grad_())
        gs.append(arrange(g.flatten() if data.draw(st.booleans()) else g).requires_grad_())
    check(vs, gs, dims, arrange=arrange if data.draw(st.booleans()) else lambda grad: grad)


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("eps", [0.0, 0.3])
def test_derivatives_of_any_order(device, dim, eps):
    inputs = (*draw(device, (3, 4), dim, torch.float64), *draw(device, (2, 3), 0, torch.float64))

    def both(v, g, other_v, other_g):
        return tuple(weight_norm_many([v, other_v], [g, other_g], [dim, 0], eps=eps))

    assert torch.autograd.gradcheck(both, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(both, inputs)

    def third(function):
        value = function(*inputs[:2], dim, eps=eps).sin().sum()
        for _ in range(3):
            value = torch.autograd.grad(value, inputs[0], create_graph=True)[0].sin().sum()
        return value

    torch.testing.assert_close(third(weight_norm), third(formula))
    hessians = [
        torch.func.hessian(lambda v, f=f: f(v, inputs[1], dim, eps=eps).sin().sum())(inputs[0])
        for f in (weight_norm, formula)
    ]
    torch.testing.assert_close(*hessians)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_slice_of_zeros(planned_device, dim, create_graph):
    v, g = draw(planned_device, (4, 4), dim)
    v.detach().select(dim, 1).zero_()
    assert torch.equal(weight_norm(v, g, dim).isnan(), v == 0)

    weight = weight_norm(v, g, dim, eps=0.5)
    dv, dg = torch.autograd.grad(weight.sum(), (v, g), create_graph=create_graph)
    assert weight.select(dim, 1).tolist() == [0] * 4
    assert dv.select(dim, 1).tolist() == pytest.approx([g.flatten()[1].item() / 0.5] * 4)
    assert dg.flatten()[1] == 0


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty(device, shape):
    v, g = (
        torch.empty(shape, device=device, requires_grad=True),
        torch.ones(shape[0], 1, device=device, requires_grad=True),
    )
    dv, dg = torch.autograd.grad(weight_norm(v, g).sum(), (v, g))
    assert (dv.shape, dg.flatten().tolist()) == (shape, [0] * shape[0])
    assert weight_norm_many([], [], []) == []


def test_unused_and_frozen_weights_get_no_gradient(device):
    vs, gs = zip(*(draw(device, (4, 8), 0) for _ in range(5)), strict=True)
    for frozen in (vs[2], gs[3], vs[4], gs[4]):
        frozen.requires_grad_(False)
    weights = weight_norm_many(vs, gs, [0] * 5)
    assert not weights[4].requires_grad
    for used in (0, 2, 3):  # each through a backward call of its own
        weights[used].sin().sum().backward()
    assert [v.grad is not None for v in vs] == [True, False, False, True, False]
    assert [g.grad is not None for g in gs] == [True, False, True, False, False]
    for i, leaf in ((2, gs[2]), (3, vs[3])):
        (expected,) = torch.autograd.grad(formula(vs[i], gs[i], 0).sin().sum(), leaf)
        assert_matches(leaf.grad, expected.double())


def test_changed_input_is_noticed_only_if_it_matters(device):
    vs, gs = zip(*(draw(device, (4, 8), 0) for _ in range(2)), strict=True)
    weights = weight_norm_many(vs, gs, [0, 0])
    vs[0].detach().mul_(2)
    weights[1].sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        weights[0].sum().backward()


BAD = [
    ({"g": (3, 1)}, r"g must have the shape \(4, 1\) or \(4,\) for dim 0, got \(3, 1\)"),
    ({"g": (1, 4)}, "g must have the shape"),
    ({"dim": -1}, "g must have one element"),
    ({"dim": 2}, r"dim must be an axis of v, whose shape is \(4, 4\), got 2"),
    ({"dim": -3}, "dim must be an axis"),
    ({"g_dtype": torch.float64}, "g must be float32 or match v"),
    pytest.param({"g_device": "cuda"}, "g must be on cpu, got cuda", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("fault", "message"), BAD)
def test_bad_input_writes_nothing(device, fault, message):
    if "g_device" in fault and device == "cuda":
        fault, message = {"g_device": "cpu"}, "g must be on cuda:0, got cpu"
    v, good = draw(device, (4, 4), 0)
    g = torch.ones(
        fault.get("g", (4, 1)), dtype=fault.get("g_dtype"), device=fault.get("g_device", device)
    )
    dim = fault.get("dim", 0)
    out, norms = torch.ones_like(v), torch.ones_like(good)
    for call in (
        lambda: weight_norm(v, g, dim),
        lambda: torch.func.grad(lambda v: weight_norm(v, g, dim).sum())(v),
        lambda: compat.weight_norm_fwd(out, norms, v, g, dim),
        lambda: compat.weight_norm_bwd(out, norms, v, v, g, good, dim),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(ValueError, match=message + r".*\(weight 1\)"):
        weight_norm_many([v, v], [good, g], [0, dim])
    assert (out == 1).all()
    assert (norms == 1).all()


def test_other_bad_input():
    v, g = draw("cpu", (4, 4), 0)
    with pytest.raises(ValueError, match="eps must not be negative"):
        weight_norm(v, g, eps=-1)
    with pytest.raises(ValueError, match="must have one length, got 2, 1 and 2"):
        weight_norm_many([v, v], [g], [0, 0])
    with pytest.raises(TypeError, match="dim must be an int or None"):
        weight_norm(v, g, 0.0)
    with pytest.raises(TypeError, match="gs"):
        weight_norm(v, 1.0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [0, 2])
def test_compat(device, dtype, dim):
    v, g = draw(device, (16, 8, 8), dim, dtype, torch.float32)
    w, dv, grad = torch.randn(3, 16, 8, 8, device=device).to(dtype)
    norms, dg = torch.empty(2, *g.shape, device=device)
    compat.weight_norm_fwd(w, norms, v, g, dim)
    compat.weight_norm_bwd(dv, dg, grad, v, g, norms, dim)
    exact = [tensor.detach().double().requires_grad_() for tensor in (v, g)]
    expected = formula(*exact, dim)
    assert_matches(w, expected.detach())
    assert_matches(norms, exact[0].detach().square().sum_to_size(g.shape).sqrt())
    for ours, theirs in zip(
        (dv, dg), torch.autograd.grad(expected, exact, grad.double()), strict=True
    ):
        assert_matches(
            ours.float() if dtype == torch.float64 else ours, theirs
        )  # norms are float32


def test_opcheck(device):
    vs, gs = map(list, zip(draw(device, (4, 8), 0), draw(device, (3, 5, 2), 1), strict=True))
    ops = torch.ops.ridgeline
    torch.library.opcheck(ops.weight_norm.default, (vs, gs, [0, 1], 0.1, True, False))
    vs, gs = ([tensor.detach() for tensor in tensors] for tensors in (vs, gs))
    *weights, norms = ops.weight_norm(vs, gs, [0, 1], 0.1, True, False)
    torch.library.opcheck(
        ops.weight_norm_grad.default, (weights, vs, gs, norms, [0, 1], [3, 2], 0.1, False)
    )


@pytest.mark.gpu
def test_cuda_graph():
    dims = [0, 1, 1]
    shapes = [(64, 96), (8, 16), (4096, 1024)]
    vs, gs = zip(*map(draw, ["cuda"] * 3, shapes, dims), strict=True)

    def step():
        weights = weight_norm_many(vs, gs, dims)
        kept_weights = [weight.detach() for weight in weights]
        return *kept_weights, *torch.autograd.grad(weights, [*vs, *gs], kept_weights)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for v in vs:
        v.detach().normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))
