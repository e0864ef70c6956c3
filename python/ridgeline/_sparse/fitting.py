"""Fits a block's kept weights, so that it returns what the dense block does for the same inputs."""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as trees

from ridgeline._sparse.calibration import Replay, Stage, unnested
from ridgeline._torch.models import with_attribute

_PASSES, _SAMPLED_BATCHES = 3, 4
_RATE = 0.01
"""Adam's first step, as a share of a typical weight."""


def _hidden_state(output: Any) -> Tensor:
    """Blocks return it first."""
    state = next(
        x for x in trees.tree_leaves(output) if torch.is_tensor(x) and x.is_floating_point()
    )
    return unnested(state)


def _error(output: Any, target: Tensor) -> Tensor:
    """Scaled so that its gradient is the relative error, which float16 can hold."""
    wanted = target.float()
    size = wanted.square().mean().clamp_min(1e-30).sqrt()
    return (_hidden_state(output).float() - wanted).square().sum() / size


def _product(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    # A weight's gradient could overflow float16.
    dtype = torch.bfloat16 if input.is_cuda and input.element_size() == 2 else torch.float32
    bias = None if bias is None else bias.to(dtype)
    return nn.functional.linear(input.to(dtype), weight.to(dtype), bias).to(input.dtype)


@torch.inference_mode(False)
def fitted(replay: Replay, stage: Stage, pruned: dict[str, Tensor]) -> dict[str, Tensor]:
    """Takes pruned matrices for a stage that is still dense. Returns better ones, or the same."""
    replay.drop_wrong_shortcuts(stage)  # showing the stage has added one
    targets = [
        list(map(_hidden_state, replay.outputs(stage, b))) for b in range(len(replay.batches))
    ]

    def sampled_error() -> float:
        batches = [batch for batch, found in enumerate(targets) if found][:_SAMPLED_BATCHES]
        errors = (map(_error, replay.outputs(stage, b), targets[b]) for b in batches)
        return sum(error.item() for each in errors for error in each)

    weights = {name: m.to(torch.float32, copy=True).requires_grad_() for name, m in pruned.items()}
    with contextlib.ExitStack() as changes:
        for parameter in replay.model.get_submodule(stage.name).parameters():
            changes.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for name, weight in weights.items():
            layer: Any = replay.model.get_submodule(name)
            forward = functools.partial(_product, weight, layer.bias)
            changes.enter_context(with_attribute(layer, "forward", forward))
        before = sampled_error()
        _train(replay, stage, list(weights.values()), targets)
        if not sampled_error() < before:  # or NaN
            return pruned
    return {name: weight.detach().to(pruned[name].dtype) for name, weight in weights.items()}


def _train(
    replay: Replay, stage: Stage, weights: list[Tensor], targets: list[list[Tensor]]
) -> None:
    dropped = [weight == 0 for weight in weights]
    rates = [_RATE * weight.square().mean().sqrt().item() for weight in weights]
    groups = [{"params": [w], "lr": rate} for w, rate in zip(weights, rates, strict=True)]
    optimiser = torch.optim.Adam(groups, eps=1e-12, fused=True)
    shuffler, count = random.Random(0), len(targets)
    order = [batch for _ in range(_PASSES) for batch in shuffler.sample(range(count), count)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(order))

    def learn(wanted: Iterator[Tensor], output: Any) -> None:
        if (error := _error(output, next(wanted))).requires_grad:
            error.backward(inputs=weights)

    for batch in order:
        replay.outputs(stage, batch, functools.partial(learn, iter(targets[batch])))
        for weight, zeros in zip(weights, dropped, strict=True):
            if weight.grad is not None:
                weight.grad.masked_fill_(zeros, 0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
