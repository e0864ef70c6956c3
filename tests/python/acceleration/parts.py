"""Small models for the tests of `accelerate`."""

import torch
from torch import nn
from torch.nn import functional


class Parts(nn.Module):
    """Layers for a subclass's `forward` to call, on inputs like `sequences()`."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 1)
        self.narrow = nn.Conv1d(3, 4, 1)
        self.norm = nn.BatchNorm1d(4)
        self.other = nn.GroupNorm(2, 4)
        self.relu = nn.ReLU(inplace=True)
        self.silu = nn.SiLU()
        self.prelu = nn.PReLU(4)
        self.skip = nn.Identity()
        self.idle = nn.Dropout(0.0)
        self.drop = nn.Dropout(0.5)
        self.tail = nn.Sequential(nn.Conv1d(4, 4, 1, bias=False), self.norm)
        self.layers = nn.ModuleList([self.norm, self.skip, self.silu])

    def with_formulas(self):
        """In place of `__init__`."""
        Parts.__init__(self)
        self.row, self.across, self.frozen = nn.LayerNorm(5), ChannelRms(), Frozen()
        self.residual = PreNorm()


class ChannelRms(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x * (x.pow(2).mean(1, keepdim=True) + 0.1).rsqrt() * self.weight[:, None]


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "mean", "var"):
            self.register_buffer(name, torch.rand(4) + 0.5)

    def forward(self, x):
        gain = self.weight * (self.var + 1e-5).rsqrt()
        return x * gain[:, None] + (self.bias - self.mean * gain)[:, None]


class PreNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(5), nn.Linear(5, 5)

    def forward(self, x):
        x = x + self.linear(self.norm(x))
        return x  # noqa: RET504  (only a variable that is assigned may start as a pending sum)


class Block(Parts):
    def forward(self, x, scale=1.0):
        y = self.conv(x)
        y = self.norm(y)
        return functional.relu(y) * scale


def sequences(device="cpu"):
    return torch.randn(3, 4, 5, dtype=torch.float64, device=device)


def define(path, source):
    """The class `Model` of a new file."""
    path.write_text(source)
    scope = {"Parts": Parts, "torch": torch, "functional": functional, "__name__": path.stem}
    exec(compile(source, str(path), "exec", dont_inherit=True), scope)
    return scope["Model"]
