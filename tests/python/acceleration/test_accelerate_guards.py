"""Whatever replaces, patches or watches a layer's code is noticed, before or after `accelerate`."""

import copy
import subprocess
import sys

import pytest
import torch
from parts import Block, define, sequences
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations, parametrize, prune

import ridgeline
from model_checks import assert_same_results, fusions, twins

pytestmark = [
    pytest.mark.usefixtures("runtime"),
    pytest.mark.filterwarnings("ignore:ridgeline.accelerate found no norm"),
]


def network():
    norms = (nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4))
    normed = (parametrizations.weight_norm(nn.Conv1d(4, 4, 1)) for _ in range(2))
    chains = ([nn.Conv1d(4, 4, 1), norm, nn.Identity(), nn.ReLU()] for norm in norms)
    return nn.Sequential(*(layer for chain in chains for layer in chain), *normed)


PATCHED = [
    *((kind, "forward") for kind in (nn.BatchNorm1d, nn.GroupNorm, nn.InstanceNorm1d)),
    *((kind, "forward") for kind in (nn.Conv1d, nn.Identity, nn.ReLU, nn.Sequential)),
    *((functional, name) for name in ("batch_norm", "group_norm", "instance_norm", "conv1d")),
    *((torch, name) for name in ("batch_norm", "group_norm", "instance_norm", "relu")),
    (functional, "relu"),
    (nn.Conv1d, "_conv_forward"),
    (nn.InstanceNorm1d, "_apply_instance_norm"),
    (parametrizations._WeightNorm, "forward"),
    (nn.Module, "_call_impl"),
    (nn.ReLU, "__call__"),
]


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(("owner", "name"), PATCHED)
def test_a_patch_is_obeyed(owner, name, before, monkeypatch):
    plain, fast = twins(network())
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: stock(*args, **kwargs).tanh())
    if before:
        fast = ridgeline.accelerate(copy.deepcopy(plain))
    assert_same_results(plain, fast, sequences())


def new_norm_code(self, input):
    return input * self.weight[:, None]


def new_function_code(input, inplace=False):
    return input.cos()


@pytest.mark.parametrize(
    ("function", "new"),
    [(nn.BatchNorm1d.forward, new_norm_code), (functional.relu, new_function_code)],
)
def test_pytorchs_code_is_replaced_inside_its_function(function, new, monkeypatch):
    plain, fast = twins(Block())
    monkeypatch.setattr(function, "__code__", new.__code__)
    for model in (fast, ridgeline.accelerate(copy.deepcopy(plain))):
        model.load_state_dict(plain.state_dict())
        assert_same_results(plain, model, sequences())


@pytest.mark.parametrize("compiled", [False, True])
def test_autoreload_replaces_the_code_of_a_forward(tmp_path, compiled):
    source = (
        "class Model(Parts):\n    def forward(self, x):\n        return self.norm(x).relu() * {}"
    )
    kind, edited = (define(tmp_path / f"model{n}.py", source.format(n)) for n in (1, 100))
    plain, fast = twins(kind())
    run, x = torch.compile(fast, backend="eager") if compiled else fast, sequences()
    torch.testing.assert_close(run(x), plain(x))
    kind.forward.__code__ = edited.forward.__code__
    torch.testing.assert_close(run(x), plain(x))
    rebuilt = ridgeline.accelerate(copy.deepcopy(plain))
    assert_same_results(plain, rebuilt, x)
    assert fusions(rebuilt)["norm"] == "relu"


def test_a_replaced_forward_has_its_own_signature(monkeypatch):
    (plain, fast), x, stock = twins(Block()), sequences(), Block.forward
    monkeypatch.setattr(Block, "forward", lambda self, x, scale=2.0, k=0: stock(self, x, scale) + k)
    torch.testing.assert_close([fast(x), fast(x, k=1)], [plain(x), plain(x, k=1)])


def test_replaced_defaults(monkeypatch):
    plain, fast = twins(Block())
    monkeypatch.setattr(Block.forward, "__defaults__", (3.0,))
    assert_same_results(plain, fast, sequences())


OTHER = torch.full((4,), 2.0, dtype=torch.float64)


def derive(module, **members):
    module.__class__ = type("Derived", (type(module),), members)


def other_weight(lookup):
    return lambda self, name: OTHER if name == "weight" else lookup(self, name)


class Gathering(dict):
    def __getitem__(self, name):
        return OTHER


class Constant(nn.Module):
    def forward(self, _):
        return OTHER


HIDING = {
    "instance": lambda m: vars(m).update(weight=OTHER),
    "property": lambda m: derive(m, weight=property(lambda _: OTHER)),
    "getattr": lambda m: derive(m, __getattr__=other_weight(nn.Module.__getattr__)),
    "getattribute": lambda m: derive(m, __getattribute__=other_weight(object.__getattribute__)),
    "own dict": lambda m: vars(m).update(_parameters=Gathering(m._parameters)),
    "parametrized": lambda m: parametrize.register_parametrization(m, "weight", Constant()),
    "pruned": lambda m: prune.custom_from_mask(m, "weight", torch.arange(4) < 2),
}


@pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)
def test_a_layer_uses_the_weight_that_python_would_find(hide):
    models, x = twins(Block()), sequences()
    for model in models:
        model(x)
        hide(model.norm)
    torch.testing.assert_close(*(model(x) for model in models))


def attachments(note):
    def calling(name):
        return lambda self, x: note() or getattr(nn.ReLU, name)(self, x)

    return {
        "forward hook": lambda m: m.register_forward_hook(note),
        "forward pre-hook": lambda m: m.register_forward_pre_hook(note),
        "backward hook": lambda m: m.register_full_backward_hook(note),
        "backward pre-hook": lambda m: m.register_full_backward_pre_hook(note),
        "global hook": lambda _: every_module.register_module_forward_hook(note),
        "global pre-hook": lambda _: every_module.register_module_forward_pre_hook(note),
        "global backward hook": lambda _: every_module.register_module_full_backward_hook(note),
        "global backward pre-hook": lambda _: every_module.register_module_full_backward_pre_hook(
            note
        ),
        "own forward": lambda m: setattr(m, "forward", calling("forward").__get__(m)),
        "class forward": lambda m: derive(m, forward=calling("forward")),
        "class call": lambda m: derive(m, __call__=calling("__call__")),
        "compiled": lambda m: setattr(m, "_compiled_call_impl", calling("forward").__get__(m)),
    }


@pytest.mark.parametrize("kind", attachments(None))
def test_whatever_is_attached_to_a_call_runs(kind, monkeypatch):
    # PyTorch remembers the kind of a global backward hook after its removal.
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)
    counts = []
    for model in twins(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())):
        calls = []
        handle = attachments(lambda *_, calls=calls: calls.append(None))[kind](model[1])
        try:
            model(sequences().requires_grad_()).sum().backward()
        finally:
            if handle is not None:
                handle.remove()
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0


SCRIPT = """
import torch
from torch import nn
{}
import ridgeline
model = ridgeline.accelerate(nn.Sequential(nn.GroupNorm(2, 4), nn.ReLU()))
x = torch.randn(3, 4, 5)
torch.testing.assert_close(model(x), nn.functional.group_norm(x, 2, model[0].weight).relu())
print(ridgeline.explain(model))
"""

PATCHED_LOOKUP = """
stock, twos = nn.Module.__getattr__, torch.full((4,), 2.0)
nn.Module.__getattr__ = lambda self, name: (found := stock(self, name), twos)[name == "weight"]
"""

UNKNOWN_PYTORCH = """
code = nn.Module._call_impl.__code__
nn.Module._call_impl.__code__ = code.replace(co_names=(*code.co_names, "_new_kind_of_hook"))
"""


@pytest.mark.parametrize("runtime", ["c++"], indirect=True)
@pytest.mark.parametrize(
    ("before_import", "expected"),
    [
        (PATCHED_LOOKUP, ["fused with relu"]),
        (UNKNOWN_PYTORCH, ["swapped, alone", "reads _new_kind_of_hook, which Ridgeline does not"]),
        ("del torch._C._aoti.unsafe_alloc_void_ptr_from_tensor", ["fused with relu"]),
    ],
    ids=["patched lookup", "unknown call", "missing name"],
)
def test_another_pytorch(before_import, expected):
    command = [sys.executable, "-c", SCRIPT.format(before_import)]
    output = subprocess.check_output(command, text=True)
    assert all(part in output for part in expected)
