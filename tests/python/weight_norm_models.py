"""A small model in each form of weight norm."""

import pytest
import torch
from torch import nn

import ridgeline

FORMS = {
    "hook": nn.utils.weight_norm,
    "parametrization": nn.utils.parametrizations.weight_norm,
    "ridgeline": ridgeline.nn.weight_norm,
}
every_form = pytest.mark.parametrize("form", list(FORMS))


class Net(nn.Module):
    def __init__(self, form, between=None):
        super().__init__()
        torch.manual_seed(0)
        layers = (nn.Conv1d(4, 4, 3, padding=1).double() for _ in range(4))
        self.first, self.second, self.third, self.unused = map(
            FORMS[form], layers, ["weight"] * 4, (0, 1, None, 0)
        )
        self.between = between

    def forward(self, x):
        x = self.first(x).tanh()
        x = self.second(x) if self.between is None else self.between(self, x)
        return self.third(x.tanh()) + self.first(x)


def pair(form, device="cpu", between=None):
    plain = Net("hook" if form == "ridgeline" else form, between).double().to(device)
    return plain, ridgeline.accelerate(Net(form, between).double().to(device))


def sample(device="cpu"):
    return torch.randn(2, 4, 6, dtype=torch.float64, device=device)


def weight_gradients(model):
    return {name: p.grad for name, p in sorted(model.named_parameters())}


def write_through_data(model):
    for parameter in model.parameters():
        parameter.data.add_(0.25)


def halve_weight(module, inputs):
    module.weight = module.weight / 2
