"""What layer, RMS and frozen batch norm take in around them."""

import copy

import pytest
import torch
from parts import Frozen, Parts, PreNorm, sequences
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ridgeline
from model_checks import absorbed_biases, assert_same_results, fusions, ran_on_kernels, twins
from norm_oracle import DTYPES, assert_matches, laid_out, placed

pytestmark = pytest.mark.usefixtures("runtime", "any_size")


def model_of(forward):
    return type("Model", (Parts,), {"__init__": Parts.with_formulas, "forward": forward})()


def post_norm(self, x, y):
    return self.row(self.idle(self.conv(x)) + y)


def pre_norm(self, x, y):
    h = self.conv(x)
    h = y + h
    kept = h
    h = self.row(h)
    return kept + h


def two_norms_of_a_sum(self, x, y):
    h = self.conv(x).tanh()
    h = self.skip(h) + y
    return self.row(h), self.silu(self.row(h)), h


def a_term_is_overwritten(self, x, y):
    h = self.skip(x) + y
    x.mul_(2)
    return self.row(h)


def modulated(self, x, y):
    scale, shift = y[:, :2].chunk(2, 1)
    return self.silu(self.row(x) * (1 + scale) + shift)


def modulated_by_token(self, x, y):
    h = self.row(x)
    h = h * y
    h += x
    return h


def enlarged(self, x, y):
    return self.row(x[:1]) * y


def scaled_after_the_activation(self, x, y):
    return self.silu(self.row(x)) * y + x


def moved(self, x, y):
    h = self.across(x).movedim(1, -1)
    return self.silu(h)


def frozen_block(self, x, y):
    h = self.frozen(x)
    h += y
    return self.relu(h)


def frozen_and_smooth(self, x, y):
    return self.silu(y + self.frozen(x))


def group_norm_styled(self, x, y):
    scale, shift = y[:, :, :2].chunk(2, 2)
    return self.relu(self.other(x) * (1 + scale) + shift)


@pytest.mark.parametrize(
    ("forward", "norm", "fused"),
    [
        (post_norm, "row", "add"),
        (pre_norm, "row", "add"),
        (two_norms_of_a_sum, "row", "add"),
        (a_term_is_overwritten, "row", None),
        (modulated, "row", "modulation and silu"),
        (modulated_by_token, "row", "modulation"),
        (enlarged, "row", None),
        (scaled_after_the_activation, "row", "silu"),
        (moved, "across", "silu"),
        (frozen_block, "frozen", "add and relu"),
        (frozen_and_smooth, "frozen", "add"),
        (group_norm_styled, "other", "modulation and relu"),
    ],
)
def test_fusions(device, forward, norm, fused):
    plain, fast = twins(model_of(forward), device)
    assert_same_results(plain, fast, sequences(device), sequences(device))
    with torch.no_grad():
        x, y = sequences(device), sequences(device)
        torch.testing.assert_close(fast(x.clone(), y), plain(x.clone(), y))
    assert fusions(fast)[norm] == fused


def returned_sum(self, x, y):
    h = self.conv(x) + y
    return h + self.silu(self.row(h)), h


def returned_alias(self, x, y):
    h = self.conv(x) + y
    kept = self.skip(h)
    h = self.row(h)
    return h, kept


def sum_given_to_a_block(self, x, y):
    h = self.conv(x) + y
    return self.residual(h), h


@pytest.mark.parametrize("forward", [returned_sum, returned_alias, sum_given_to_a_block])
def test_a_sum_that_the_caller_gets_is_before_its_norm_in_the_graph(device, forward):
    x, y = sequences(device), sequences(device)
    results = [model(x, y) for model in twins(model_of(forward), device)]
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), h) for out, h in results))


def test_without_gradients_any_sum_is_fused(device):
    plain, fast = twins(model_of(returned_sum), device)
    with torch.no_grad():
        x, y = sequences(device), sequences(device)
        torch.testing.assert_close(fast(x, y), plain(x, y))
    assert fusions(fast)["row"] == "add and silu"


class Centred(nn.Module):
    """Its backward does not need the input."""

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True)
        return x / (x.pow(2).mean(-1, keepdim=True) + 0.1).sqrt()


def input_updated(self, x, y):
    h = self.conv(x)
    h += self.silu(self.centred(h))
    return h


def alias_updated(self, x, y):
    h = self.conv(x) + y
    kept = h
    h = self.centred(h)
    return kept.add_(h)


def shift_updated(self, x, y):
    term = self.conv(x)
    first = self.row(x) * y + term
    second = self.silu(self.row(y) * x + term)
    term += first * second
    return term


@pytest.mark.parametrize("forward", [input_updated, alias_updated, shift_updated])
def test_what_the_plain_model_does_not_save_may_be_overwritten(device, forward):
    model = model_of(forward)
    model.centred = Centred()
    assert_same_results(*twins(model, device), sequences(device), sequences(device))


def shift_first(self, x, y):
    return y + self.row(x) * y


def test_a_sum_has_its_first_terms_layout(device):
    x = laid_out(sequences(device), [1, 0, 2])
    plain, fast = twins(model_of(shift_first), device)
    assert fast(x, x).stride() == plain(x, x).stride()


@pytest.mark.parametrize("forward", [frozen_block, pre_norm])
def test_a_tensor_subclass(device, forward):
    kind = type("Subclass", (torch.Tensor,), {})
    x, y = (sequences(device).requires_grad_() for _ in range(2))
    results = [
        model(x.as_subclass(kind), y.as_subclass(kind))
        for model in twins(model_of(forward), device)
    ]
    assert type(results[0]) is type(results[1])
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), (x, y)) for each in results))


def test_a_blocks_last_sum_goes_into_the_next_blocks_norm(device):
    plain, fast = twins(nn.Sequential(PreNorm(), PreNorm(), PreNorm()), device)
    assert_same_results(plain, fast, sequences(device))
    assert list(fusions(fast).values()) == [None, "add", "add"]

    x = sequences(device).requires_grad_()
    expected = torch.autograd.grad(plain(x).sin().sum(), x)
    for reentrant in (False, True):
        x.grad = None
        checkpoint(fast, x, use_reentrant=reentrant).sin().sum().backward()
        torch.testing.assert_close((x.grad,), expected)


@pytest.mark.parametrize("forward", [pre_norm, modulated, frozen_block])
def test_a_gradient_penalty(device, forward):
    x, y = (sequences(device).requires_grad_() for _ in range(2))

    def penalty_gradients(model):
        output = torch.utils._pytree.tree_leaves(model(x, y))[0]
        first = torch.autograd.grad(output.sin().sum(), (x, y), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), (x, y))

    torch.testing.assert_close(*map(penalty_gradients, twins(model_of(forward), device)))


class Causal(nn.Conv1d):
    def forward(self, x, before=None):
        x = functional.pad(x, (2, 0)) if before is None else torch.cat([before, x], 2)
        return super().forward(x)


class Cached(Parts):
    def __init__(self):
        self.with_formulas()
        self.causal, self.last = Causal(4, 4, 3), nn.LayerNorm(4)

    def forward(self, x):
        cache, count, index = [x[:, :, :2]], [0], 0
        h = self.silu(x)
        h = self.causal(h, cache[index])
        cache[index] = x
        count[0] += 1
        h = self.across(h)
        h = self.conv(h).permute(0, 2, 1)
        h = self.last(h)
        return h, self.causal(x), cache[0] * count[0]


def test_biases_pass_a_subclass_that_pads_a_cache_and_a_permutation(device):
    plain, fast = twins(Cached(), device)
    assert_same_results(plain, fast, sequences(device))
    assert absorbed_biases(fast) == ["across", "last"]


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)


class OneReader(Reader):
    def forward(self, x):
        size = x.shape[-1]
        x = self.first(x)
        return self.second(x) * size


class TwoReaders(Reader):
    def forward(self, x):
        return self.first(x) + self.second(x)


class AsksForTheDtype(Reader):
    def forward(self, x):
        return self.first(x).to(x.dtype)


class InFullPrecision(Reader):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.first(x)


def hooked():
    reader = OneReader()
    reader.first.register_forward_hook(lambda module, inputs, output: output + inputs[0])
    return reader


@pytest.mark.parametrize(
    ("reader", "casts"),
    [
        (lambda: nn.Linear(5, 5), True),
        (lambda: nn.Conv1d(4, 4, 1), True),
        (OneReader, True),
        *((reader, False) for reader in (TwoReaders, AsksForTheDtype, InFullPrecision, hooked)),
        (nn.Tanh, False),
    ],
)
def test_a_result_is_narrowed_only_for_a_sole_reader_that_would_cast_it(device, reader, casts):
    plain = nn.Sequential(nn.LayerNorm(5), reader()).to(device)
    fast, x = ridgeline.accelerate(copy.deepcopy(plain)), sequences(device).float()
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(fast(x), plain(x))
    assert fusions(fast) == {"0": "cast" if casts else None}


def cast_back(self, x, y):
    return (self.row(x.float()) * (1 + y)).type_as(x)


def test_a_cast_after_modulation(device):
    plain = model_of(cast_back).to(device)
    fast, x = ridgeline.accelerate(copy.deepcopy(plain)), sequences(device).float()
    torch.testing.assert_close(fast(x.bfloat16(), x), plain(x.bfloat16(), x))
    assert fusions(fast)["row"] == "modulation and cast"


class FrozenBlock(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.norm, self.activation = Frozen(), activation

    def forward(self, x, y):
        return self.activation(self.norm(x) + y)


@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU(), nn.LeakyReLU(0.2)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_frozen_norm_against_float64(isa_device, dtype, activation):
    wide = torch.promote_types(dtype, torch.float32)
    plain = FrozenBlock(activation).to(isa_device)
    exact, fast = copy.deepcopy(plain).double(), ridgeline.accelerate(plain.to(wide))
    arrangements = [
        *(lambda t, layout=layout: laid_out(t, layout) for layout in ("first", "last", "chwn")),
        lambda t: placed(t, [0, 1, 2], [1, 1, 1], 1),
        lambda t: placed(t, [0, 2, 1], [1, 2, 1], 0),
    ]
    for length, arrange in ((n, each) for n in (1, 7, 1000) for each in arrangements):
        x, y, grad = torch.randn(3, 3, 4, length, device=isa_device).to(wide)
        given = [arrange(x.to(dtype)).requires_grad_(), arrange(y).requires_grad_()]
        doubles = [tensor.detach().double().requires_grad_() for tensor in given]
        found, expected = fast(*given), exact(*doubles)
        grad *= (
            exact.norm(doubles[0]) + doubles[1]
        ).abs() > 1e-4  # either side of the kink is right
        assert found.dtype == wide
        assert_matches(found.detach(), expected.detach())
        gradients = (
            torch.autograd.grad(found, given, grad),
            torch.autograd.grad(expected, doubles, grad.double()),
        )
        for ours, theirs in zip(*gradients, strict=True):
            assert_matches(ours, theirs)
    assert ran_on_kernels(fast) == (1, 1)


def test_frozen_norm_with_a_trained_weight_is_left_to_pytorch(device):
    plain, fast = twins(FrozenBlock(nn.ReLU()), device)
    for model in (plain, fast):
        model.norm.weight = nn.Parameter(model.norm.weight)
    assert_same_results(plain, fast, sequences(device), sequences(device))
