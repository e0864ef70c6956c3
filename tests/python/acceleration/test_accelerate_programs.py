"""Random `forward`s do the same when accelerated. Set PROGRAMS for a longer run."""

import os
import random
from unittest import mock

import pytest
import torch
from parts import define
from torch import nn
from torch.nn import functional

from model_checks import fusions, twins

PROGRAMS, BATCH = int(os.environ.get("PROGRAMS", 400)), 100

LAYERS = ["norm", "conv", "silu"] * 2 + ["other", "relu", "skip", "drop", "tail", "prelu"]
CALLS = [f"self.{layer}({{}})" for layer in LAYERS]
CALLS += [f"self.{layer}({{}})" for layer in ("row", "row", "across", "frozen", "residual")]
CALLS += [
    "({} * (1 + c[:, :, :1]) + b[:, :, :1])",
    "({} * a)",
    "{}.transpose(0, 2).transpose(2, 0)",
]
CALLS += ["{}.to(b.dtype)", "functional.relu({})", "functional.leaky_relu({}, 0.2)", "{}.relu()"]
BUFFER_READS = [
    "({} - self.norm.running_mean[:, None])",
    "({} + self.norm.running_var[:, None].expand(3, 4, 5))",
    "({} * (1 + self.norm.num_batches_tracked))",
    "(self.norm.running_mean.sum() + {})",
    "({} + self.norm.running_mean[[1]])",
]
# None changes what an earlier call saved for backward: PyTorch's own gradient would be wrong.
PATCHES = [
    "self.norm.eps = 0.3",
    "self.row.eps = 0.3",
    "self.norm.eval()",
    "self.norm.running_mean = self.norm.running_mean + 1",
    "self.norm.weight = torch.nn.Parameter(self.norm.weight * 0.9)",
    "self.conv.bias = torch.nn.Parameter(self.conv.bias + 1)",
    "self.silu, self.relu = self.relu, self.silu",
    "self.skip.forward = torch.tanh",
    "self.silu.register_forward_hook(lambda module, inputs, output: output * 0.5)",
    "functional.relu = lambda x, inplace=False: x.abs()",
    "torch.nn.GroupNorm.forward = lambda self, x: x.cos()",
]
FAILURES = ["raise KeyError", "a = self.conv(b[:, :3])", "b = self.norm(c[:1, :, :1])", "self.gone"]
FAILURES += ["c = self.relu(self.norm(a) + self.narrow(b))"] * 2
HEADS = [
    ["if self.training:"],
    ["if self.training:", "else:"],
    ["if a.sum() > 0:"],
    ["if self.norm.num_batches_tracked % 2:"],
    ["for _ in range(2):"],
    ["with torch.no_grad():"],
    ["try:", "except (KeyError, RuntimeError, ValueError, AttributeError):"],
]


def expression(rng, depth):
    roll = rng.random()
    if depth == 0 or roll < 0.15:
        return rng.choice("abc")
    if roll < 0.8:
        return rng.choice(CALLS if roll < 0.72 else BUFFER_READS).format(expression(rng, depth - 1))
    return f"({expression(rng, depth - 1)} + {expression(rng, depth - 1)})"


def statements(rng, count, depth):
    for _ in range(count):
        roll = rng.random()
        if roll < 0.2 and depth < 2:
            for head in rng.choice(HEADS):
                yield head
                yield from (f"    {s}" for s in statements(rng, rng.randint(1, 3), depth + 1))
        elif roll < 0.24 and depth:
            yield f"return {expression(rng, 2)}"
        elif roll < 0.32:
            yield rng.choice(PATCHES)
        elif roll < (0.38 if depth else 0.33):
            yield rng.choice(FAILURES)
        else:
            operator = "+=" if roll > 0.9 else "="
            yield f"{rng.choice('abc')} {operator} {expression(rng, rng.randint(1, 3))}"


def program(seed):
    rng = random.Random(seed)
    lines = [*statements(rng, rng.randint(2, 7), 0), f"return {expression(rng, 2)}"]
    body = "".join(f"        {line}\n" for line in lines)
    head = "class Model(Parts):\n    __init__ = Parts.with_formulas\n"
    return f"{head}    def forward(self, a, b, c):\n{body}"


def observe(model, given):
    """What the caller sees, the exception if there is one, and a function for the gradients."""
    torch.manual_seed(1)
    leaves = [each.clone().requires_grad_() for each in given]
    inputs, output, error = [leaf.clone() for leaf in leaves], None, None
    with (
        mock.patch.object(functional, "relu", functional.relu),
        mock.patch.object(nn.GroupNorm, "forward", nn.GroupNorm.forward),
    ):
        try:
            output = model(*inputs)
        except Exception as raised:
            error = raised

    def gradients():
        sources = [*leaves, *model.parameters()]
        return torch.autograd.grad(output.sin().sum(), sources, materialize_grads=True)

    return (output, inputs, model.state_dict()), error, gradients


def compare(plain, fast, given):
    """Whether it got as far as the gradients."""
    expected, expected_error, expected_gradients = observe(plain, given)
    found, error, gradients = observe(fast, given)
    assert isinstance(error, type(expected_error)), error
    torch.testing.assert_close(found, expected)
    if error is not None:
        return False
    try:
        reference = expected_gradients()
    except RuntimeError:  # the program overwrote what PyTorch's backward needs, or has no graph
        return False
    torch.testing.assert_close(gradients(), reference)
    return True


@pytest.mark.usefixtures("runtime", "any_size")
@pytest.mark.parametrize("first", range(0, PROGRAMS, BATCH))
def test_random_programs(first, tmp_path):
    fused = differentiated = 0
    for seed in range(first, first + BATCH):
        source = program(seed)
        plain, fast = twins(define(tmp_path / f"model{seed}.py", source)())
        given = torch.randn(3, 3, 4, 5, dtype=torch.float64)
        for training, grad in ((True, True), (False, True), (seed % 2 == 0, False)):
            try:
                with torch.set_grad_enabled(grad):
                    differentiated += compare(plain.train(training), fast.train(training), given)
            except Exception as error:
                error.add_note(f"seed {seed}, training {training}, grad {grad}\n{source}")
                raise
        fused += any(fusions(fast).values())
    assert fused > BATCH / 5
    assert differentiated > BATCH
