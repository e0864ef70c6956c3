"""`explain` lists every norm, and each reason has a place. `accelerate` says if it took nothing."""

import re
import warnings
from pathlib import Path

import pytest
import torch
from parts import Block, Parts, sequences
from torch import nn

import ridgeline
from model_checks import twins

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}


def llama(transformers):
    config = transformers.LlamaConfig(num_attention_heads=2, vocab_size=8, **SMALL)
    return transformers.LlamaModel(config)


def vit(transformers):
    return transformers.ViTModel(transformers.ViTConfig(num_attention_heads=2, **SMALL))


def detr(transformers):
    backbone = transformers.ResNetConfig(hidden_sizes=[8, 8], depths=[1, 1], embedding_size=8)
    config = transformers.DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1)
    return transformers.DetrModel(config)


@pytest.mark.parametrize("build", [llama, vit, detr])
def test_norms_that_are_left_alone_are_listed(build):
    model = build(pytest.importorskip("transformers"))
    expected = [name for name, module in model.named_modules() if "Norm" in type(module).__name__]
    with pytest.warns(UserWarning, match="found no norm") as caught:
        ridgeline.accelerate(model, exclude=expected)
    assert caught[0].filename == __file__
    summary, *lines = ridgeline.explain(model).splitlines()
    assert summary == f"{len(expected)} norms: 0 on Ridgeline's kernels"
    assert [line.split()[0] for line in lines] == expected != []
    assert all(re.search(r"left alone: .+ \(.+\.py:\d+\)$", line) for line in lines)


def test_no_warning_when_something_is_taken():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ridgeline.accelerate(ridgeline.accelerate(Block()))
        ridgeline.accelerate(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))


def used_twice(self, x):
    y = self.norm(x)
    return self.silu(y) + y


def overtaken(self, x):
    y = self.norm(x)
    x = x.cos()
    return self.silu(y), x


def unknown_activation(self, x):
    return torch.tanh(self.norm(x))


def broadcast(self, x):
    row = x[:1]
    y = self.norm(x)
    return self.relu(y + row)


def by_keyword(self, x):
    return self.norm(input=x)


def hook(*_):
    return None


def line_at_the_place(text):
    line = next(line for line in text.splitlines() if line.startswith("norm "))
    file, number = re.search(r"\(([^()]+):(\d+)\)$", line).groups()
    return line, Path(file).read_text().splitlines()[int(number) - 1].strip()


@pytest.mark.usefixtures("runtime")
@pytest.mark.parametrize(
    ("forward", "reason", "source"),
    [
        (used_twice, "its output is needed as it is", "return self.silu(y) + y"),
        (overtaken, "other code runs before its output is used", "x = x.cos()"),
        (unknown_activation, "the function that comes next", "return torch.tanh(self.norm(x))"),
        (broadcast, "differs in shape", "return self.relu(y + row)"),
        (by_keyword, "does nothing with a layer's output", "def by_keyword(self, x):"),
    ],
)
def test_a_reason_names_the_file_and_line(forward, reason, source):
    fast = twins(type("Model", (Parts,), {"forward": forward})())[1]
    del fast.tail
    fast(sequences())
    line, found = line_at_the_place(ridgeline.explain(fast))
    assert reason in line
    assert found == source


def test_a_hook_is_named():
    fast = twins(Block())[1]
    fast.norm.register_forward_hook(hook)
    fast(sequences())
    line, found = line_at_the_place(ridgeline.explain(fast))
    assert "it has hooks" in line
    assert found == "def hook(*_):"
