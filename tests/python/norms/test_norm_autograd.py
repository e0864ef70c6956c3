"""Higher derivatives, transforms, and what is saved."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ridgeline
from norm_oracle import ACTIVATIONS, KINDS, SLOPE, assert_matches, formula, laid_out, norm

every_kind = pytest.mark.parametrize("kind", KINDS)
every_activation = pytest.mark.parametrize("activation", list(ACTIVATIONS))


def pair(kind, activation, running=None):
    """Ours and the formula, as functions of input, weight, bias and perhaps a residual."""

    def ours(x, weight, bias, residual=None):
        fused = {"activation": activation, "negative_slope": SLOPE, "residual": residual}
        return norm(x, kind, 2, weight, bias, running or (None, None), running is None, **fused)

    def exact(x, weight, bias, residual=None):
        return ACTIVATIONS[activation](formula(x, kind, 2, weight, bias, residual, running))

    return ours, exact


def leaves(device, residual=True, per_sample=False):
    parameter = (2, 4) if per_sample else (4,)
    shapes = [(2, 4, 3), parameter, parameter] + [(2, 4, 3)] * residual
    return tuple(
        torch.randn(s, dtype=torch.float64, device=device).requires_grad_() for s in shapes
    )


@pytest.mark.parametrize("residual", [False, True])
@every_activation
@pytest.mark.parametrize("kind", [*KINDS, "frozen"])
def test_first_and_second_derivatives(device, kind, activation, residual):
    running = tuple(torch.rand(2, 4, dtype=torch.float64, device=device) + 0.5)
    ours, _ = pair("batch", activation, running) if kind == "frozen" else pair(kind, activation)
    given = leaves(device, residual, per_sample=kind == "group")
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(ours, given, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(ours, given, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("shapes", [[(4,), (1,)], [(2, 4), (4,)], [(4,), ()]], ids=str)
@pytest.mark.parametrize("kind", [*KINDS, "frozen"])
def test_derivatives_of_input_bias_and_slope(device, kind, shapes):
    running = tuple(torch.rand(2, 4, dtype=torch.float64, device=device) + 0.5)
    mode = ("batch", running, False) if kind == "frozen" else (kind, (None, None), True)

    def ours(x, weight, bias, residual, input_bias, slope):
        fused = {"residual": residual, "input_bias": input_bias, "negative_slope": slope}
        return norm(x, mode[0], 2, weight, bias, *mode[1:], activation="leaky_relu", **fused)

    small = [torch.randn(s, dtype=torch.float64, device=device).requires_grad_() for s in shapes]
    given = (*leaves(device), *small)
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(ours, given, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(ours, given, check_fwd_over_rev=True, **options)


def test_a_layer_owns_a_parameter_given_as_its_slope(device):
    slope = torch.nn.Parameter(torch.full((4,), SLOPE))
    layer = ridgeline.nn.GroupNorm(2, 4, activation="leaky_relu", negative_slope=slope).to(device)
    x = torch.randn(2, 4, 3, device=device)
    layer(x).sum().backward()
    assert_matches(layer.negative_slope.grad, formula(x, "group", 2).clamp(max=0).sum((0, 2)))
    assert list(layer.state_dict()) == ["weight", "bias", "negative_slope"]


@every_activation
@every_kind
def test_third_derivative_with_dependent_arguments(device, kind, activation):
    x, weight, bias = leaves(device, residual=False)

    def third(function):
        value = function(x, weight * x.mean(), bias, x).sin().sum()
        for _ in range(3):
            value = torch.autograd.grad(value, x, create_graph=True)[0].sin().sum()
        return value

    torch.testing.assert_close(*map(third, pair(kind, activation)))


@every_kind
def test_gradient_penalty_in_float16(device, kind):
    x = torch.randn(4, 4, 30, device=device).half().requires_grad_()
    weight, bias = (torch.randn(4, device=device, requires_grad=True) for _ in range(2))
    direction = torch.randn(4, 4, 30, device=device).half()

    def penalty_gradient(function):
        y = function(x, weight, bias)
        (dx,) = torch.autograd.grad(y, x, direction.to(y.dtype), create_graph=True)
        return torch.autograd.grad(dx.float().square().sum(), weight)[0]

    found, expected = map(penalty_gradient, pair(kind, "silu"))
    # Both round dx to float16, and may do so to either side.
    torch.testing.assert_close(found, expected, rtol=torch.finfo(torch.float16).eps, atol=0)


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(lambda *a: f(*a).sin().sum(), argnums=1),
    "jacrev": torch.func.jacrev,
    "jacfwd": torch.func.jacfwd,
    "hessian": lambda f: torch.func.hessian(lambda *a: f(*a).sin().sum()),
    "vmap": lambda f: lambda *a: torch.vmap(f)(*(torch.stack([t, t.cos()]) for t in a)),
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("transform", list(TRANSFORMS))
@every_kind
def test_torch_func(device, kind, transform):
    given = leaves(device)
    for activation in ("relu", "gelu"):
        found, expected = (TRANSFORMS[transform](f)(*given) for f in pair(kind, activation))
        torch.testing.assert_close(found, expected)


def test_vmap_of_a_jacobian_in_evaluation(device):
    layer = ridgeline.nn.BatchNorm1d(3).to(device).eval()
    layer.running_var.uniform_(1, 2)
    found = torch.vmap(torch.func.jacrev(layer))(torch.randn(5, 1, 3, device=device))
    expected = torch.diag((layer.running_var.double() + layer.eps).rsqrt())
    assert_matches(found.detach().view(5, 3, 3), expected.expand(5, 3, 3))


def test_vmap_over_an_eager_backward(device):
    given = leaves(device)
    directions = torch.randn(5, 2, 4, 3, dtype=torch.float64, device=device)

    def products(function):
        y = function(*given)
        return torch.vmap(lambda v: torch.autograd.grad(y, given, v, retain_graph=True))(directions)

    torch.testing.assert_close(*map(products, pair("instance", "leaky_relu")))


@pytest.mark.parametrize("name", ["BatchNorm1d", "InstanceNorm1d"])
def test_running_statistics_under_grad(device, name):
    layers = [getattr(ridgeline.nn, name)(4, track_running_stats=True).to(device) for _ in range(2)]
    x = torch.randn(3, 4, 5, device=device)
    layers[0](x)
    torch.func.grad(lambda x: layers[1](x).sum())(x)
    torch.testing.assert_close(layers[1].state_dict(), layers[0].state_dict())


@every_activation
def test_output_may_be_changed_in_place(device, activation):
    given = leaves(device)
    ours, exact = pair("batch", activation)
    found = torch.autograd.grad(ours(*given).mul_(2).add_(given[3]).sin().sum(), given)
    expected = torch.autograd.grad((exact(*given) * 2 + given[3]).sin().sum(), given)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("form", ["channels-last", "broadcast", "gaps"])
def test_saved_tensor_hooks_may_change_the_layout(device, form):
    given = leaves(device)
    x = {
        "channels-last": lambda x: laid_out(x, "last"),
        "broadcast": lambda x: laid_out(x[:1], "last").expand_as(x),
        "gaps": lambda x: laid_out(x.repeat(1, 2, 1), "last")[:, :4],
    }[form](given[0])
    ours, exact = pair("group", "relu")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        y = ours(x, *given[1:])
    expected = torch.autograd.grad(exact(x, *given[1:]).sin().sum(), given, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(y.sin().sum(), given), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    given = leaves(device)
    ours, exact = pair("instance", "relu")
    checkpoint(ours, *given, use_reentrant=reentrant).sin().sum().backward()
    expected = torch.autograd.grad(exact(*given).sin().sum(), given)
    torch.testing.assert_close(tuple(leaf.grad for leaf in given), expected)


@pytest.mark.parametrize(("activation", "tensors"), [(None, 1), ("relu", 1 + 1 / 16), ("silu", 2)])
def test_what_is_saved(device, activation, tensors):
    x, residual = (torch.randn(2, 4, 4096, device=device, requires_grad=True) for _ in range(2))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        with torch.no_grad():
            norm(x, "batch", activation=activation, residual=residual)
        assert saved == []
        norm(x, "batch", activation=activation, residual=residual)
    assert sum(saved) == tensors * x.nbytes + 2 * 4 * 4


@pytest.mark.parametrize("offset", [0, 1])
def test_the_mask_starts_clear_in_used_memory(device, offset):
    for size in range(2, 34):
        x = torch.randn(offset + size, device=device)[offset:].view(1, 1, size)
        residual = torch.full_like(x, -9).requires_grad_()
        used = [torch.full((128,), -1, dtype=torch.int32, device=device) for _ in range(16)]
        del used
        y = norm(x, "instance", residual=residual, activation="relu")
        assert not torch.autograd.grad(y.sum(), residual)[0].any()
