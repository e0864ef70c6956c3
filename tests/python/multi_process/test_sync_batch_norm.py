"""Synchronised batch norm equals one process on the joined batch."""

import contextlib
import copy
import itertools
import pickle
from unittest import mock

import pytest
import torch
from torch import distributed, nn

import ridgeline
from model_checks import assert_same_results, count_fused, twins
from norm_oracle import ACTIVATIONS, DTYPES, SLOPE, assert_matches, by_channel, formula, laid_out
from ranks import run_on_ranks
from ridgeline._norm import sync
from ridgeline.nn import SyncBatchNorm

CHANNELS = 12


def own_part(tensor, sizes):
    return tensor.split(sizes)[distributed.get_rank()]


def summed(tensor):
    distributed.all_reduce(tensor)
    return tensor


def splits():
    """Samples by rank: equal, unequal with a single one, and with an empty rank."""
    ranks = distributed.get_world_size()
    return [[3] * ranks, [4, 1, 2, 7][:ranks], [0, 5, 0, 1][:ranks] if ranks > 1 else [5]]


def check_layer(device, sizes, spatial, dtype, layout, activation, residual):
    wide = torch.promote_types(dtype, torch.float32)
    shape = (sum(sizes), CHANNELS, *spatial)
    # Each sample has a mean of its own, so that the ranks' statistics differ.
    x = (torch.randn(shape) + by_channel(torch.randn(shape[0], 1) + 3, torch.empty(shape))).to(
        device, dtype
    )
    added, dy = torch.randn(2, *shape).to(device, dtype)
    options = {"activation": activation, "negative_slope": SLOPE}
    if activation == "prelu":
        options = {"activation": "leaky_relu", "negative_slope": nn.Parameter(torch.randn(1))}
    layer = SyncBatchNorm(CHANNELS, **options).to(device, wide)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)

    exact = [t.detach().double().requires_grad_() for t in (x, added, *layer.parameters())]
    z = formula(exact[0], "batch", 1, exact[2], exact[3], exact[1] if residual else None)
    y = torch.where(z > 0, z, z * exact[4]) if activation == "prelu" else ACTIVATIONS[activation](z)
    dy *= torch.stack([(z - kink).abs() > 1e-3 for kink in (-3, 0, 3, 6)]).all(0)
    y.backward(dy.double())

    given = [laid_out(own_part(t, sizes), layout).requires_grad_() for t in (x, added)]
    found = layer(*given[: 1 + residual])
    found.backward(own_part(dy, sizes))

    what = f"{sizes} {spatial} {dtype} {layout} {activation} {residual}"
    var, mean = torch.var_mean(x.double().transpose(0, 1).flatten(1), 1)
    gain = max(2 * var.min().item() ** -0.5, 1)
    assert_matches(found.detach(), own_part(y.detach(), sizes), what, gain)
    for ours, theirs in zip(given[: 1 + residual], exact, strict=False):
        assert_matches(ours.grad, own_part(theirs.grad, sizes), what, gain**2)
    for ours, theirs in zip(layer.parameters(), exact[2:], strict=True):
        assert_matches(summed(ours.grad), theirs.grad, what, gain * x.numel() ** 0.5)
    assert_matches(layer.running_mean, 0.1 * mean, what)
    assert_matches(layer.running_var, 0.9 + 0.1 * var, what)
    assert layer.num_batches_tracked == 1


def values_and_gradients(device):
    fusions = itertools.cycle(itertools.product([*ACTIVATIONS, "prelu"], (False, True)))
    forms = [
        ((), "first"),
        ((5, 7), "first"),
        ((5, 7), "last"),
        ((3, 4, 40), "first"),
        ((9,), "chwn"),
    ]
    for sizes, dtype, (spatial, layout) in itertools.product(splits(), DTYPES, forms):
        check_layer(device, sizes, spatial, dtype, layout, *next(fusions))


def masks(device):
    for sizes, momentum, layout in itertools.product(splits(), (0.1, None), ("first", "last")):
        x, dy = torch.randn(2, sum(sizes), CHANNELS, 37).to(device, torch.float64)
        mask = (torch.rand(len(x), 1, 37) < 0.6).to(device)
        mask[-1] = False  # for one split, all of a rank
        mask[: sizes[0]] |= layout == "last"
        x, dy = (t.masked_fill(~mask, torch.nan) for t in (x, dy))
        plain = nn.BatchNorm1d(CHANNELS, momentum=momentum).to(device, torch.float64)
        layer = SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
        expected = torch.zeros_like(x)
        expected.mT[mask[:, 0]] = plain(x.requires_grad_().mT[mask[:, 0]])
        expected.backward(dy)

        own = laid_out(own_part(x.detach(), sizes), layout).requires_grad_()
        own_mask = own_part(mask, sizes)
        found = layer(own, mask=None if own_mask.all() else own_mask)
        found.backward(own_part(dy, sizes))
        torch.testing.assert_close(found, own_part(expected, sizes))
        torch.testing.assert_close(own.grad, own_part(x.grad, sizes))
        torch.testing.assert_close(summed(layer.weight.grad), plain.weight.grad)
        torch.testing.assert_close(layer.state_dict(), plain.state_dict())


def pytorchs_options(device):
    sizes = splits()[-1]
    for options in (
        {"momentum": None},
        {"momentum": 0.0},
        {"affine": False},
        {"track_running_stats": False},
    ):
        plain = nn.BatchNorm1d(CHANNELS, **options).to(device, torch.float64)
        layer = SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
        for training in (True, True, False):
            x = torch.randn(sum(sizes), CHANNELS, 3).to(device, torch.float64)
            own = own_part(x, sizes)
            # In evaluation each rank is on its own.
            expected = own_part(plain(x), sizes) if training else plain.eval()(own)
            torch.testing.assert_close(layer.train(training)(own), expected)
            torch.testing.assert_close(layer.state_dict(), plain.state_dict())


def hard_batches(device):
    rank = distributed.get_rank()
    for momentum in (0.1, None):
        layer = SyncBatchNorm(2, momentum=momentum, device=device)
        before = copy.deepcopy(layer.state_dict())
        layer(torch.empty(0, 2, 3, device=device, requires_grad=True)).sum().backward()
        torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
        assert layer.weight.grad.tolist() == [0, 0]

        only = layer(torch.ones(int(rank == 0), 2, device=device))
        assert only.tolist() == [[0, 0]] * (rank == 0)
        assert layer.running_var.isfinite().all()

    sizes = splits()[1]
    x = (torch.randn(sum(sizes), 2, 500) + 1e4).to(device)
    expected = own_part(formula(x, "batch"), sizes)
    # The mean itself is rounded to 2^-10.
    torch.testing.assert_close(layer(own_part(x, sizes)).double(), expected, rtol=0, atol=2e-3)
    everyones = layer.running_var.new_empty(2 * distributed.get_world_size())
    distributed.all_gather_into_tensor(everyones, layer.running_var)
    assert (everyones.view(-1, 2) == layer.running_var).all()


def one_collective_each_way(device):
    layer = SyncBatchNorm(CHANNELS, activation="relu", device=device)
    x = torch.randn(2, CHANNELS, 5, device=device, requires_grad=True)
    group = distributed.group.WORLD
    start = group._get_sequence_number_for_group()
    y = layer(x, x)
    assert group._get_sequence_number_for_group() == start + 1
    y.sum().backward()
    assert group._get_sequence_number_for_group() == start + 2
    layer(x.detach()).sum().backward()
    layer.eval()(x).sum().backward()
    assert group._get_sequence_number_for_group() == start + 3


def smaller_groups(device):
    group, _ = distributed.new_subgroups(2)
    layer = SyncBatchNorm(CHANNELS, process_group=group, device=device)
    x = torch.randn(2, 2, 3, CHANNELS).to(device)
    pair, member = divmod(distributed.get_rank(), 2)
    expected = formula(x[pair].flatten(0, 1), "batch").view_as(x[pair])[member]
    assert_matches(layer(x[pair, member]).detach(), expected, terms=10)


class Block(nn.Module):
    """Alone, `norm` would wait for the shortcut's norm, in order to take it as its residual."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)
        self.shortcut = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))
        self.last = nn.BatchNorm1d(4)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += self.shortcut(x)
        y = y.relu()
        return torch.relu(self.last(y) + x)


def accelerated_with_a_hook_on_one_rank(device):
    plain, _ = twins(Block(), device)
    fast = ridgeline.accelerate(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))
    if distributed.get_rank() == 0:
        fast.norm.register_forward_hook(lambda *_: None)
    sizes = splits()[1]
    x = torch.randn(sum(sizes), 4, 6).to(device, torch.float64)
    expected, found = plain(x), fast(own_part(x, sizes))
    torch.testing.assert_close(found, own_part(expected, sizes))
    for y in (expected, found):
        y.sin().sum().backward()
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(summed(ours.grad), theirs.grad)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert count_fused(fast) == (1, 3)


def compiled(device):
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.SyncBatchNorm(4), nn.ReLU())
    model = ridgeline.accelerate(model.to(device, torch.float64))
    twin = copy.deepcopy(model)
    twin.compile(backend="aot_eager")
    x = own_part(torch.randn(sum(splits()[0]), 4, 6), splits()[0]).to(device, torch.float64)
    assert_same_results(model, twin, x)


CASES = [
    values_and_gradients,
    masks,
    pytorchs_options,
    hard_batches,
    one_collective_each_way,
    accelerated_with_a_hook_on_one_rank,
]


def test_two_ranks(device, tmp_path):
    run_on_ranks(2, "gloo", device, tmp_path, [*CASES, compiled])


def test_four_ranks(tmp_path):
    run_on_ranks(4, "gloo", "cpu", tmp_path, [*CASES, smaller_groups])


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def never_waits_for_the_gpu(device):
    x = torch.randn(4, CHANNELS, 9, device=device, requires_grad=True)
    for momentum in (0.1, None):
        layer = SyncBatchNorm(CHANNELS, momentum=momentum, activation="relu", device=device)
        expected = torch.autograd.grad(layer(x, x).square().sum(), x)
        torch.cuda._sleep(2_000_000_000)
        with no_waiting():
            found = torch.autograd.grad(layer(x, x).square().sum(), x)
        assert not torch.cuda.current_stream().query()
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def as_if_in_company(device):
    """One rank would skip the collectives, and NCCL allows no more on one card."""
    with mock.patch.object(
        sync, "synchronises", lambda m: isinstance(m, nn.SyncBatchNorm) and m.training
    ):
        for case in (*CASES, never_waits_for_the_gpu):
            case(device)


@pytest.mark.gpu
def test_nccl(tmp_path):
    run_on_ranks(1, "nccl", "cuda", tmp_path, [values_and_gradients, as_if_in_company])


def test_without_a_process_group_it_is_batch_norm(device):
    plain, _ = twins(Block(), device)
    fast = ridgeline.accelerate(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))
    assert isinstance(fast.norm, SyncBatchNorm)
    assert_same_results(plain, fast, torch.randn(3, 4, 6).to(device, torch.float64))
    assert type(ridgeline.restore(fast).norm) is nn.SyncBatchNorm


def test_conversion_keeps_activations_hooks_and_sharing():
    slope = nn.Parameter(torch.tensor([0.3]))
    shared = ridgeline.nn.BatchNorm1d(4, activation="leaky_relu", negative_slope=slope)
    model = nn.Sequential(shared, nn.BatchNorm1d(4).eval(), shared, nn.GroupNorm(2, 4))
    twin, parameters = copy.deepcopy(model), list(model.parameters())
    calls = []
    hook = model[1].register_forward_hook(lambda *_: calls.append(1))

    assert SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert [type(layer) for layer in model] == [SyncBatchNorm] * 3 + [nn.GroupNorm]
    assert model[0] is model[2]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    x = torch.randn(5, 4)
    torch.testing.assert_close(model(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    hook.remove()
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), model(x))
    assert calls == [1]


def test_conversion_after_accelerate_can_be_restored():
    plain, fast = twins(Block())
    SyncBatchNorm.convert_sync_batchnorm(fast)
    assert_same_results(plain, fast, torch.randn(3, 4, 6).double())
    assert type(ridgeline.restore(fast).norm) is nn.SyncBatchNorm


def test_timms_layers_go_through_timms_conversion():
    layers = pytest.importorskip("timm.layers")
    plain, _ = twins(nn.Sequential(nn.BatchNorm2d(4), layers.BatchNormAct2d(4)))
    model = copy.deepcopy(plain)
    with pytest.raises(ValueError, match="1 has its own forward, which would be lost"):
        SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm2d

    fast = ridgeline.accelerate(layers.convert_sync_batchnorm(model))
    assert isinstance(fast[1], SyncBatchNorm)
    assert_same_results(plain, fast, torch.randn(3, 4, 2, 2).double())
    assert count_fused(fast) == (1, 2)
