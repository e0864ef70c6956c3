"""Eager norms go past PyTorch's dispatcher, but only where it has nothing to do."""

import gc
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ridgeline import _torch, functional
from ridgeline._library import load_module

OP = torch.ops.ridgeline.norm_tracking.default


def arguments(x, weight=None, eps=1e-5):
    return (x, weight, *[None] * 7, 0.0, 2, 2, True, eps, 1, 0.0, True)


def called_directly(*given):
    """The results, and whether the dispatcher was spared."""
    passed_on = []
    call = load_module("torch", "ridgeline.direct").norm_tracking(
        lambda *same: passed_on.append(same) or OP(*same)
    )
    return call(*given), not passed_on


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.permute(2, 1, 0),
        lambda x: x[:1, :, :1].permute(2, 1, 0),
        lambda x: x[..., ::2],
        lambda x: x[:1].expand(3, -1, -1),
        lambda x: x.as_strided((2, 2, 2), (1, 3, 3)),
        lambda x: x[:0],
    ],
    ids=["dense", "permuted", "ones", "gaps", "broadcast", "overlapping", "empty"],
)
def test_same_results_and_strides_as_the_op(device, view):
    x = view(torch.randn(3, 4, 6, device=device))
    given = arguments(x, torch.nn.Parameter(torch.randn(x.shape[1], device=device)))
    found, direct = called_directly(*given)
    assert direct
    torch.testing.assert_close(found, OP(*given), rtol=0, atol=0)
    assert found[0].stride() == torch.empty_like(x).stride()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(
    "special",
    [
        lambda t: (-t)._neg_view(),
        lambda t: t.as_subclass(Subclass),
        lambda t: torch._efficientzerotensor(t.shape, device=t.device),
    ],
    ids=["negated", "subclass", "zeros without memory"],
)
def test_special_tensors_go_to_the_dispatcher(device, special, position):
    tensors = [torch.randn(shape, device=device) for shape in ((3, 4, 6), 4)]
    tensors[position] = special(tensors[position])
    found, direct = called_directly(*arguments(*tensors))
    assert not direct
    torch.testing.assert_close(found, OP(*arguments(*tensors)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("given", "error"),
    [
        (arguments(torch.ones(3, 4, 6), eps=None), RuntimeError),
        (arguments(torch.ones(3, 4, 6), weight=2.0), RuntimeError),
        (arguments(None), RuntimeError),
        (arguments(torch.ones(3, 4, 6))[:-1], RuntimeError),
        (arguments(torch.ones(3, 4).to_sparse()), NotImplementedError),
        (arguments(torch.ones(3, 4).to_mkldnn()), NotImplementedError),
    ],
    ids=["no eps", "a number as weight", "no input", "too few", "sparse", "opaque"],
)
def test_errors_are_those_of_the_op(given, error, capfd):
    with pytest.raises(error) as expected:
        OP(*given)
    was_quiet = not capfd.readouterr().err
    with pytest.raises(error) as found:
        called_directly(*given)
    assert str(found.value) == str(expected.value)
    assert (not capfd.readouterr().err) == was_quiet


def test_a_call_that_ran_out_of_memory_is_not_repeated():
    call = load_module("torch", "ridgeline.direct").norm_tracking(pytest.fail)
    with pytest.raises(RuntimeError, match="ridgeline: out of memory"):
        call(*arguments(torch.ones(1).expand(2**28, 2, 2**28)))


def step(device):
    x = torch.randn(3, 4, 6, device=device, requires_grad=True)
    functional.group_norm(x, 2).sum().backward()


def test_a_dispatch_mode_sees_both_passes(device):
    seen = set()

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.name())
            return op(*args, **kwargs or {})

    with Mode():
        step(device)
    assert {"ridgeline::norm_tracking", "ridgeline::norm_grad"} <= seen


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_traced_graph_holds_the_norm(pre_dispatch):
    first, second = torch.randn(2, 3, 4, 6)
    graph = make_fx(lambda x: functional.group_norm(x, 2), pre_dispatch=pre_dispatch)(first)
    torch.testing.assert_close(graph(second), torch.nn.functional.group_norm(second, 2))


@pytest.mark.parametrize("all_threads", [False, True])
def test_pytorchs_profiler_sees_both_passes(all_threads):
    config = torch._C._profiler._ExperimentalConfig(profile_all_threads=all_threads)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, experimental_config=config) as profile:
        step("cpu")
    seen = {event.name for event in profile.events()}
    assert {"ridgeline::norm_tracking", "ridgeline::norm_grad"} <= seen


def test_nothing_is_leaked(device):
    x = torch.randn(3, 4, 6, device=device)
    references = sys.getrefcount(x), x._use_count()
    results, _ = called_directly(*arguments(x))
    memory = [StorageWeakRef(result.untyped_storage()) for result in results]
    del results
    gc.collect()
    assert [each.expired() for each in memory] == [True, True]
    assert (sys.getrefcount(x), x._use_count()) == references


def test_the_op_serves_where_pytorch_lacks_a_function(monkeypatch):
    def load(*_):
        raise AttributeError

    assert _torch.direct_call("norm_tracking") is not OP
    monkeypatch.setattr(_torch, "load_module", load)
    assert _torch.direct_call("norm_tracking") is OP
