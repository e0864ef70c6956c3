"""The binding's quick looks into a module must agree with Python's."""

import subprocess
import sys

import pytest
import torch
from ridgeline._modules import attributes, is_bare
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize, prune

import ridgeline
from ridgeline._accelerate import known

NAMES = ("weight", "bias", "running_mean", "num_batches_tracked", "eps")
OTHER = torch.full((4,), 2.0)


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


def add_property_later(module):
    derive(module)
    attributes(module, "weight")
    type(module).weight = property(lambda _: OTHER)


HIDING = {
    "instance": lambda m: vars(m).update(weight=OTHER),
    "property": lambda m: derive(m, weight=property(lambda _: OTHER)),
    "later property": add_property_later,
    "getattr": lambda m: derive(m, __getattr__=other_weight(nn.Module.__getattr__)),
    "getattribute": lambda m: derive(m, __getattribute__=other_weight(object.__getattribute__)),
    "own dict": lambda m: vars(m).update(_parameters=Gathering(m._parameters)),
    "parametrized": lambda m: parametrize.register_parametrization(m, "weight", Constant()),
    "pruned": lambda m: prune.custom_from_mask(m, "weight", torch.arange(4) < 2),
}


@pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)
def test_a_layer_uses_the_weight_that_python_would_find(hide):
    ours, theirs = ridgeline.nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    hide(ours), hide(theirs)
    for name, found in zip(NAMES, attributes(ours, *NAMES), strict=True):
        assert found is getattr(ours, name)
    x = torch.randn(5, 4)
    torch.testing.assert_close(ours(x), theirs(x))


PATCHED_BEFORE_IMPORT = """
from torch import nn
stock = nn.Module.__getattr__
nn.Module.__getattr__ = lambda self, name: "patched" if name == "weight" else stock(self, name)
from ridgeline._modules import attributes
layer = nn.Module()
layer._parameters["weight"] = None
print(*attributes(layer, "weight"))
"""


def test_a_patch_from_before_the_import_is_obeyed():
    output = subprocess.check_output([sys.executable, "-c", PATCHED_BEFORE_IMPORT], text=True)
    assert output == "patched\n"


def test_a_missing_attribute_raises_and_nothing_is_leaked():
    layer = nn.GroupNorm(2, 4)
    weight = layer.weight
    references = sys.getrefcount(weight), sys.getrefcount(layer)
    assert attributes(layer, "weight")[0] is weight
    with pytest.raises(AttributeError, match="'GroupNorm' object has no attribute 'scale'"):
        attributes(layer, "weight", "scale")
    assert (sys.getrefcount(weight), sys.getrefcount(layer)) == references


def ignore(*_):
    return None


ATTACHMENTS = {
    "forward hook": lambda m: m.register_forward_hook(ignore),
    "forward pre-hook": lambda m: m.register_forward_pre_hook(ignore),
    "backward hook": lambda m: m.register_full_backward_hook(ignore),
    "backward pre-hook": lambda m: m.register_full_backward_pre_hook(ignore),
    "global forward hook": lambda _: every_module.register_module_forward_hook(ignore),
    "global forward pre-hook": lambda _: every_module.register_module_forward_pre_hook(ignore),
    "global backward hook": lambda _: every_module.register_module_full_backward_hook(ignore),
    "global backward pre-hook": lambda _: every_module.register_module_full_backward_pre_hook(
        ignore
    ),
    "own forward": lambda m: setattr(m, "forward", ignore),
    "class forward": lambda m: derive(m, forward=ignore),
    "class call": lambda m: derive(m, __call__=ignore),
    "compiled": lambda m: setattr(m, "_compiled_call_impl", ignore),
    "excluded": lambda m: setattr(m, known.EXCLUDED, True),
}


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("attach", ATTACHMENTS.values(), ids=ATTACHMENTS)
def test_whatever_is_attached_to_a_call_is_noticed(attach, native, monkeypatch):
    # PyTorch remembers the kind of a global backward hook after its removal.
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)
    if not native:
        monkeypatch.setattr(known, "is_bare", ignore)
    module = nn.ReLU()
    assert is_bare(module, nn.ReLU.forward, None)
    assert known._only_calls(module, nn.ReLU.forward)
    handle = attach(module)
    try:
        assert not known._only_calls(module, nn.ReLU.forward)
    finally:
        if handle is not None:
            handle.remove()
