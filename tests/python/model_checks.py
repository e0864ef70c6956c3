"""Compares an accelerated model with its plain twin."""

import copy
import re

import torch
from torch.utils._pytree import tree_leaves

import ridgeline


def twins(model, device="cpu", **options):
    """The model in float64 with non-trivial norms, and an accelerated copy."""
    model = model.double().to(device)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.uniform_(0.5, 1.5)
    return model, ridgeline.accelerate(copy.deepcopy(model), **options)


def run_step(model, inputs):
    torch.manual_seed(1)
    model.zero_grad()
    leaves = [input.clone().requires_grad_() for input in inputs]
    given = [leaf.clone() for leaf in leaves]  # models may write to these
    outputs = [leaf for leaf in tree_leaves(model(*given)) if isinstance(leaf, torch.Tensor)]
    sum(output.sin().sum() for output in outputs).backward()
    gradients = [tensor.grad for tensor in (*leaves, *model.parameters())]
    return outputs, given, gradients, list(model.buffers())


def assert_same_results(plain, fast, *inputs):
    """Outputs, writes to the inputs, gradients and buffers, in training and then evaluation."""
    for training in (True, False):
        found, expected = (run_step(model.train(training), inputs) for model in (fast, plain))
        torch.testing.assert_close(found, expected)


def fusions(model):
    """From each norm's name to what `explain` says it was fused with, or None."""
    lines = ridgeline.explain(model).splitlines()[1:]
    found = {
        line.split()[0]: re.search(r"fused with ([a-z6_ ]+?)(?= \(|[:,;]|$)", line)
        for line in lines
    }
    return {name: match and match[1] for name, match in found.items()}


def count_fused(model):
    found = fusions(model)
    return sum(fusion is not None for fusion in found.values()), len(found)


def ran_on_kernels(model):
    """How many of the norms that have been called never went to PyTorch, and their number."""
    lines = [line for line in ridgeline.explain(model).splitlines()[1:] if "will take" not in line]
    ours = [line for line in lines if "swapped" in line and "PyTorch ran it" not in line]
    return len(ours), len(lines)


def absorbed_biases(model):
    """The names of the norms that took a convolution's bias."""
    lines = ridgeline.explain(model).splitlines()
    return [line.split()[0] for line in lines if "takes a convolution's bias" in line]
