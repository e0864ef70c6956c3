"""Fits a block's kept weights, so that it returns what it did in the dense model."""

import contextlib
import functools
import random
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as trees

from ridgeline._sparse.calibration import Replay, Stage, replaced_forward

_PASSES, _SAMPLED_BATCHES = 3, 4
_RATE = 0.007
"""Adam's first step, as a share of a typical weight."""


def _result(output: Any) -> Tensor:
    """Blocks return their hidden state first."""
    return next(
        x for x in trees.tree_leaves(output) if torch.is_tensor(x) and x.is_floating_point()
    )


def _error(output: Any, target: Any) -> Tensor:
    """Relative, and a sum, so that its gradient suits float16."""
    found, wanted = _result(output).float(), _result(target).float()
    return (found - wanted).square().sum() / wanted.square().mean().clamp_min(1e-30).sqrt()


def _product(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    # A weight's gradient could overflow float16.
    dtype = torch.bfloat16 if input.is_cuda and input.element_size() == 2 else torch.float32
    bias = None if bias is None else bias.detach().to(dtype)
    return nn.functional.linear(input.to(dtype), weight.to(dtype), bias).to(input.dtype)


class Fitter:
    """For a model's stages in order. Only one has float32 weights and Adam's state at a time."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._targets: list[list[Any]] = []
        self._previous: Stage | None = None

    def note_targets(self, stage: Stage) -> None:
        """While it is dense. With the dense model's inputs, a fit mends earlier errors too."""
        targets: list[list[Any]] = [[] for _ in self._replay.batches]
        earlier = None if self._previous is None else (self._previous, self._targets)
        for batch, outputs in enumerate(targets):
            self._replay.visit(stage, batch, outputs.append, earlier)
        self._previous, self._targets = stage, targets

    @torch.inference_mode(False)
    def fitted(self, stage: Stage, matrices: dict[str, Tensor]) -> dict[str, Tensor]:
        """From pruned ones, which it returns if they were better."""
        weights = {
            name: matrix.to(torch.float32, copy=True).requires_grad_()
            for name, matrix in matrices.items()
        }
        with contextlib.ExitStack() as changes:
            for name, weight in weights.items():
                layer: Any = self._replay.model.get_submodule(name)
                forward = functools.partial(_product, weight, layer.bias)
                changes.enter_context(replaced_forward(layer, forward))
            before = self._sample_error(stage)
            self._train(stage, list(weights.values()))
            if not self._sample_error(stage) < before:  # or NaN
                return matrices
        return {name: weight.detach().to(matrices[name].dtype) for name, weight in weights.items()}

    def _sample_error(self, stage: Stage) -> float:
        total = 0.0
        for batch in [b for b, targets in enumerate(self._targets) if targets][:_SAMPLED_BATCHES]:
            outputs: list[Any] = []
            self._replay.visit(stage, batch, outputs.append)
            total += sum(error.item() for error in map(_error, outputs, self._targets[batch]))
        return total

    def _train(self, stage: Stage, weights: list[Tensor]) -> None:
        dropped = [weight == 0 for weight in weights]
        rates = [_RATE * weight.square().mean().sqrt().item() for weight in weights]
        groups = [{"params": [w], "lr": rate} for w, rate in zip(weights, rates, strict=True)]
        optimiser = torch.optim.Adam(groups, eps=1e-12, fused=True)
        shuffler, count = random.Random(0), len(self._targets)
        order = [batch for _ in range(_PASSES) for batch in shuffler.sample(range(count), count)]
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(order))

        def learn(targets: Any, output: Any) -> None:
            error = _error(output, next(targets))
            if error.requires_grad:
                error.backward(inputs=weights)

        for batch in order:
            watcher = functools.partial(learn, iter(self._targets[batch]))
            self._replay.visit(stage, batch, watcher, with_grad=True)
            for weight, zeros in zip(weights, dropped, strict=True):
                if weight.grad is not None:
                    weight.grad.masked_fill_(zeros, 0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
