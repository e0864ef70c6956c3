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
