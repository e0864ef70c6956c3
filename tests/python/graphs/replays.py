"""A small model that shows when its Python runs."""

import copy
import dataclasses
import functools
import types

import numpy as np
import torch
from torch import nn

import ridgeline

RUNS = []


@dataclasses.dataclass(slots=True)
class Settings:
    scale: float
    finish: functools.partial


class Net(nn.Module):
    """`extra(self, y, *args, **kwargs)` finishes its `forward`."""

    offset = 0.0

    def __init__(self, extra=lambda self, y: y):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout())
        self.head = nn.Linear(8, 4)
        self.register_buffer("shift", torch.randn(4))
        self.gain, self.terms, self.config = 1.0, [0.5], types.SimpleNamespace(power=1)
        self.config.inner = Settings(1.0, functools.partial(torch.mul, other=1.0))
        self.array, self.extra = np.zeros(2), extra

    def forward(self, x, *args, **kwargs):
        RUNS.append(id(self))
        y = self.head(self.body(x).mean((2, 3))) ** self.config.power
        y = y * self.gain + self.shift + sum(self.terms) + self.offset + self.array.sum()
        y = self.config.inner.finish(y) * self.config.inner.scale
        return self.extra(self, y, *args, **kwargs)


def image(device, side=8, dtype=torch.float32):
    return torch.randn(2, 3, side, side, device=device, dtype=dtype)


def twins(device, *extra):
    """Both are accelerated, so their results have the same bits. The second has graphs."""
    plain = Net(*extra).to(device).eval()
    return ridgeline.accelerate(plain), ridgeline.accelerate(copy.deepcopy(plain), graphs=True)


def is_replayed(model, *args, **kwargs):
    RUNS.clear()
    model(*args, **kwargs)
    return id(model) not in RUNS


def assert_same(plain, fast, make_input, *args, calls=4, **kwargs):
    for _ in range(calls):
        x = make_input()
        found, expected = fast(x, *args, **kwargs), plain(x, *args, **kwargs)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
