"""Eager norms go past PyTorch's dispatcher, but only where it has nothing to do."""

import gc
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ridgeline import functional
from ridgeline._norm.options import GROUP, NOT_RUNNING, OPERANDS, Operands, Options, Running
from ridgeline._torch import native

OP = torch.ops.ridgeline.norm_tracking.default
OPTIONS = Options(GROUP, 2, True, 1e-5, 1, 0.0)


def directly(*operands):
    """None if the call is left to the dispatcher."""
    return native.run_norm(Operands(*operands), NOT_RUNNING, OPTIONS)


def by_the_op(*operands):
    return OP(*Operands(*operands), *NOT_RUNNING, *OPTIONS, False)[0]


def test_the_tables_of_arguments_follow_the_schemas():
    def names(op):
        return [argument.name for argument in op._schema.arguments]

    operands, options = len(OPERANDS), len(Options._fields)
    assert names(OP)[:operands] == list(OPERANDS)
    assert len(names(OP)) == operands + len(Running._fields) + options + 2
    assert names(OP)[-2 - options :] == [*Options._fields, "save", "valid"]
    assert names(torch.ops.ridgeline.norm_grad.default)[1 : 1 + operands] == list(OPERANDS)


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
    weight = torch.nn.Parameter(torch.randn(x.shape[1], device=device))
    found = directly(x, weight)
    torch.testing.assert_close(found, by_the_op(x, weight), rtol=0, atol=0)
    assert found.stride() == torch.empty_like(x).stride()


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
    assert directly(*tensors) is None
    found = functional.group_norm(tensors[0], 2, tensors[1], activation="relu")
    torch.testing.assert_close(found, by_the_op(*tensors), rtol=0, atol=0)


ONES = torch.ones(3, 4, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": None}, "input must be a Tensor, got NoneType"),
        ({"input": ONES, "weight": 2.0}, "weight must be a Tensor, got float"),
        ({"input": ONES, "eps": None}, "eps"),
        ({"input": ONES.to_sparse()}, "input must be a dense tensor .* got torch.sparse_coo"),
        ({"input": ONES.to_mkldnn()}, "input must be a dense tensor .* got torch._mkldnn"),
        ({"input": ONES, "residual": ONES.to_mkldnn()}, "residual must be a dense tensor"),
    ],
    ids=["no input", "a number as weight", "no eps", "sparse", "opaque", "opaque residual"],
)
def test_a_wrong_type_gets_one_line(arguments, message, capfd):
    with pytest.raises(TypeError, match=message) as raised:
        functional.group_norm(num_groups=2, **arguments)
    assert "\n" not in str(raised.value)
    assert not capfd.readouterr().err


def test_a_call_that_ran_out_of_memory_is_not_repeated():
    with pytest.raises(torch.OutOfMemoryError, match="ridgeline: out of memory"):
        directly(torch.ones(1).expand(2**28, 2, 2**28))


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
    x = torch.randn(3, 4, 6, device=device, requires_grad=True)
    references = sys.getrefcount(x), x._use_count()
    output = directly(x)
    results = [output, output.grad_fn.saved_tensors[len(OPERANDS)]]
    results += torch.autograd.grad(output, x, output.detach())
    memory = [StorageWeakRef(result.untyped_storage()) for result in results]
    del output, results
    gc.collect()
    assert [each.expired() for each in memory] == [True] * 3
    assert (sys.getrefcount(x), x._use_count()) == references
