"""What users do to a model before and after `accelerate`."""

import copy
import inspect
import io
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock

import ridgeline
from model_checks import assert_same_results, count_fused, fusions, twins

X = torch.randn(3, 4, 5, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def network():
    stem = (nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU(0.3))
    return nn.Sequential(*stem, BasicBlock(4, 4))


def test_model_keeps_its_identity():
    model = network()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    signature = inspect.signature(model[3].forward)
    assert ridgeline.accelerate(model) is model
    assert (type(model), type(model[3])) == (nn.Sequential, BasicBlock)
    assert type(model[1]) is nn.InstanceNorm2d
    assert isinstance(model[1], ridgeline.nn.InstanceNorm2d)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    assert inspect.signature(model[3].forward) == signature


def test_second_call_changes_nothing():
    plain, fast = twins(network())
    assert_same_results(plain, fast, X)
    before = ridgeline.explain(fast), [dict(vars(module)) for module in fast.modules()]
    ridgeline.accelerate(fast)
    assert (ridgeline.explain(fast), [vars(module) for module in fast.modules()]) == before


def test_restore_leaves_no_trace():
    plain, fast = twins(network(), exclude=["3.bn1"])
    assert_same_results(plain, fast, X)
    assert ridgeline.restore(fast) is fast
    for ours, theirs in zip(fast.modules(), plain.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
    assert b"ridgeline" not in pickle.dumps(fast)
    assert_same_results(plain, fast, X)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_are_independent_and_still_fuse(duplicate):
    plain, original = twins(network())
    fast = duplicate(original)
    for parameter in original.parameters():
        parameter.detach().zero_()
    assert_same_results(plain, fast, X)
    assert count_fused(fast) == (3, 3)
    assert original[3].bn1.num_batches_tracked == 0
    assert b"ridgeline" not in pickle.dumps(ridgeline.restore(fast))


@pytest.mark.parametrize("duplicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_shallow_copies_run_their_own_children(duplicate):
    blocks = [duplicate(block) for block in twins(BasicBlock(4, 4))]
    for block in blocks:
        block._modules = block._modules | {"conv1": nn.Identity()}
    assert_same_results(*blocks, X)
    assert count_fused(blocks[1]) == (2, 2)


@pytest.mark.gpu
def test_data_parallel():
    plain, fast = (nn.DataParallel(model, [0, 0]) for model in twins(network(), "cuda"))
    x = torch.cat([X, X + 1]).cuda()
    torch.testing.assert_close(fast(x), plain(x))
    assert_same_results(plain.eval(), fast.eval(), x[:1])


def replace_activation(model):
    model[2] = nn.Tanh()
    model[3].relu = nn.SiLU()


def replace_norm(model):
    model[1] = nn.Identity()
    model[3].bn2 = nn.GroupNorm(2, 4).double()


def change_settings(model):
    model[2].negative_slope = 0.7
    model[1].eps = 0.5


def insert_layer(model):
    model.insert(2, nn.Softsign())


def patch_forwards(model):
    model[2].forward = torch.cos
    inner = model[3].bn1.forward
    model[3].bn1.forward = lambda x: inner(x) * 2


def parametrize_norm(model):
    nn.utils.parametrize.register_parametrization(model[1], "weight", nn.Softplus())


CHANGES = [
    *(replace_activation, replace_norm, change_settings, insert_layer, patch_forwards),
    *(parametrize_norm, nn.SyncBatchNorm.convert_sync_batchnorm),
]


@pytest.mark.parametrize("change", CHANGES)
def test_changes_afterwards(change):
    plain, fast = twins(network())
    assert_same_results(plain, fast, X)
    change(plain)
    change(fast)
    assert_same_results(plain, fast, X)
    if change is not patch_forwards:
        assert_same_results(plain, ridgeline.restore(fast), X)


@pytest.mark.parametrize(
    "patch",
    [
        (BasicBlock, "forward", lambda self, x: self.bn1(x) * 2),
        (nn.ReLU, "forward", lambda self, x: x.cos()),
        (nn.functional, "relu", lambda x, inplace: x.cos()),
    ],
)
def test_patched_afterwards(patch):
    plain, fast = twins(network())
    with mock.patch.object(*patch):
        assert_same_results(plain, fast, X)


def test_norm_patched_beforehand():
    with mock.patch.object(nn.BatchNorm2d, "forward", lambda self, x: x * self.weight[0]):
        assert_same_results(*twins(network()), X)


def test_counter_cast_to_float():
    plain, fast = (model.type(torch.DoubleTensor) for model in twins(network()))
    assert_same_results(plain, fast, X)


@pytest.mark.parametrize("order", [(0, 1, 3, 2), (1, 2, 3, 0), (2, 3, 0, 1)])
def test_unusual_layouts_come_out_as_from_pytorch(order):
    x = X.permute(order).contiguous().permute(*map(order.index, range(4)))
    plain, fast = twins(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    torch.testing.assert_close(fast(x), plain(x), check_stride=True)


def test_hook_removed_before_a_checkpoint_is_recomputed():
    gradients = []
    for model in twins(network()):
        with model[3].bn2.register_forward_hook(lambda *_: None):
            y = checkpoint(model, X, use_reentrant=False)
        gradients.append(torch.autograd.grad(y.sin().sum(), model[0].weight))
    torch.testing.assert_close(*gradients)


class OwnState(BasicBlock):
    def __getstate__(self):
        return dict(self.__dict__), "extra"

    def __setstate__(self, state):
        self.__dict__.update(state[0])


def test_own_way_of_pickling():
    plain, fast = twins(OwnState(4, 4))
    assert_same_results(plain, saved_and_loaded(fast), X)
    assert "OwnState has its own way of being copied" in ridgeline.explain(fast)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_tracers():
    plain, fast = (model.eval() for model in twins(network()))
    assert_same_results(plain, torch.fx.symbolic_trace(fast), X)
    with torch.no_grad():
        traced = torch.jit.trace(fast.eval(), X)
        exported = torch.export.export(fast, (X,)).module()
    x = X.clone().requires_grad_()
    for model in (traced, exported):
        found, expected = (torch.autograd.grad(m(x).sin().sum(), x) for m in (model, plain))
        torch.testing.assert_close(found, expected)
    with pytest.raises(RuntimeError, match=r"ridgeline\.restore"):
        torch.jit.script(fast)


@pytest.mark.parametrize("part", [slice(2), slice(2, None), slice(1, 3)])
def test_sliced_container(part):
    plain, fast = twins(network())
    assert_same_results(plain[part], fast[part], X)


def test_shared_norm_is_fused_by_each_caller():
    norm = nn.BatchNorm2d(4)
    model = nn.Sequential(norm, nn.ReLU(), nn.Sequential(norm, nn.Tanh()), norm, nn.GELU())
    plain, fast = twins(model)
    assert_same_results(plain, fast, X)
    text = ridgeline.explain(fast)
    assert all(part in text for part in ("with relu", "with gelu", "Tanh that comes next"))


HOOKS = {
    "forward": lambda m, log: m.register_forward_hook(lambda _, i, o: log(*i, o) or o * 2),
    "pre": lambda m, log: m.register_forward_pre_hook(lambda _, i: log(*i) or i[0] + 1),
    "backward": lambda m, log: m.register_full_backward_hook(lambda _, i, o: log(*i, *o)),
}


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("where", ["0", "0.1", "1", "2"])
@pytest.mark.parametrize("hook", list(HOOKS))
def test_hooks_see_what_they_did(hook, where, before):
    inner = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    plain = nn.Sequential(inner, nn.Identity(), nn.ReLU()).double()
    fast = copy.deepcopy(plain)
    if not before:
        ridgeline.accelerate(fast)
    logs = [[], []]
    for model, seen in zip((plain, fast), logs, strict=True):
        handle = HOOKS[hook](model.get_submodule(where), lambda *t, seen=seen: seen.extend(t))
    ridgeline.accelerate(fast)
    assert_same_results(plain, fast, X)
    assert logs[0]
    torch.testing.assert_close(*logs)
    assert fusions(fast) == {"0.1": None}
    handle.remove()
    fast(X)
    assert fusions(fast) == {"0.1": "relu"}


def test_global_hooks_see_every_layer():
    plain, fast = twins(network())
    outputs = []
    with nn.modules.module.register_module_forward_hook(lambda m, i, o: outputs.append(o.clone())):
        plain(X)
        expected, outputs[:] = list(outputs), []
        fast(X)
    torch.testing.assert_close(outputs, expected)


class Defaults(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(4, eps=1e-3)


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2


def test_subclasses():
    plain, fast = twins(nn.Sequential(Defaults(), nn.ReLU(), Doubled(4), nn.ReLU()))
    fast = saved_and_loaded(fast)
    assert_same_results(plain, fast, X)
    assert isinstance(fast[0], Defaults)
    assert fusions(fast) == {"0": "relu", "2": None}
    assert "Doubled: left alone: it has its own forward" in ridgeline.explain(fast)
    assert [type(layer) for layer in ridgeline.restore(fast)] == [type(layer) for layer in plain]


def test_exclude():
    plain, fast = twins(network(), exclude=["2", "3"])
    assert_same_results(plain, fast, X)
    assert count_fused(fast) == (0, 3)
    assert isinstance(fast[1], ridgeline.nn.InstanceNorm2d)
    assert not isinstance(fast[3].bn1, ridgeline.nn.BatchNorm2d)
    assert ridgeline.explain(fast).count("left alone: it is excluded") == 2


def test_lone_and_lazy_norms():
    assert_same_results(*twins(nn.GroupNorm(2, 4)), X)
    lazy = ridgeline.accelerate(nn.Sequential(nn.LazyBatchNorm2d(dtype=torch.float64), nn.ReLU()))
    assert "it is lazy" in ridgeline.explain(lazy)
    lazy(X)
    ridgeline.accelerate(lazy)(X)
    assert count_fused(lazy) == (1, 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"exclude": ["missing"]}, ValueError, "exclude must name modules"),
        ({"exclude": [nn.ReLU]}, TypeError, "exclude must hold names"),
        ({"memory_format": "nhwc"}, TypeError, "memory_format must be"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    model = network()
    with pytest.raises(error, match=message):
        ridgeline.accelerate(model, **options)
    assert b"ridgeline" not in pickle.dumps(model)


@pytest.mark.parametrize("name", ["accelerate", "explain", "restore"])
def test_model_must_be_a_module(name):
    with pytest.raises(TypeError, match=f"{name}: model must be a torch.nn.Module"):
        getattr(ridgeline, name)(torch.relu)
