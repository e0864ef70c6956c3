"""What the programs here share. None of them imports Ridgeline, unless that is its subject."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x):
        return torch.relu(self.norm(self.conv(x)) + x)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def forward(self, x):
        return self.second(self.first(x))

    def encode(self, x):
        return self.first(x)


def images():
    return torch.randn(2, 4, 6, 6)


def train(model, optimiser=None, steps=3):
    optimiser = optimiser or torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = nn.MSELoss()(model(images()), images())
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def is_accelerated(model):
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    return all("forward" in vars(norm) for norm in norms)


def runs_fused(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(images())
    names = " ".join(event.name for event in profile.events())
    return "ridgeline::norm" in names and "aten::relu" not in names
