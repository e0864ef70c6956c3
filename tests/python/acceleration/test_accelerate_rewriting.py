"""A rewritten `forward` is the user's code still: its signature, its lines and its decorators."""

import functools
import gc
import sys
import traceback
import weakref

import pytest
import torch
from parts import Block, Parts, define, sequences
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ridgeline
from model_checks import assert_same_results, fusions, twins
from ridgeline._accelerate import rewrite

pytestmark = pytest.mark.usefixtures("runtime")


class Attention(Parts):
    def forward(self, x):
        h = self.norm(x)
        v = self.conv(h)
        weights = (h @ h.mT).softmax(-1)
        return self.other(weights @ v)


def test_an_expression_is_evaluated_once():
    counts = []
    for model in twins(Attention()):
        with FlopCounterMode(display=False) as counter:
            model(sequences())
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_traceback_names_the_line_of_the_layer_that_raised():
    with pytest.raises(RuntimeError) as raised:
        twins(Block())[1](sequences()[:, :3])
    lines = [frame.line for frame in traceback.extract_tb(raised.tb)]
    assert "y = self.conv(x)" in lines
    assert "y = self.norm(y)" not in lines


def test_code_grows_in_proportion_to_the_results_alive(tmp_path):
    def code_size(count):
        names = [f"y{index}" for index in range(count)]
        body = "".join(f"        {name} = self.norm(x)\n" for name in names)
        end = f"        return {', '.join(f'self.silu({name})' for name in names)}\n"
        source = f"class Model(Parts):\n    def forward(self, x):\n{body}{end}"
        plain, fast = twins(define(tmp_path / f"model{count}.py", source)())
        assert_same_results(plain, fast, sequences())
        return len(fast.forward.ridgeline_rule.eager.__code__.co_code)

    assert code_size(300) < 15 * code_size(30)


def doubling(forward):
    @functools.wraps(forward)
    def wrapper(self, *args, **kwargs):
        return forward(self, *args, **kwargs) * 2

    return wrapper


def without_wraps(forward):
    def wrapper(self, x):
        return forward(self, x + 1).tanh()

    return wrapper


def with_options(shift):
    def decorate(forward):
        @functools.wraps(forward)
        def wrapper(*args):
            return forward(args[0], x=args[1]) + shift * len(forward.__code__.co_varnames)

        return wrapper

    return decorate


@pytest.mark.parametrize(
    "decorators",
    [[doubling], [without_wraps], [with_options(3)], [doubling, torch.enable_grad(), doubling]],
    ids=["wraps", "bare", "options", "stacked"],
)
def test_a_decorated_forward_is_fused_and_its_decorator_gets_a_real_result(decorators):
    def forward(self, x):
        return self.other(self.silu(self.norm(x)))

    decorated = functools.reduce(lambda inner, outer: outer(inner), decorators, forward)
    inner = type("Model", (Parts,), {"forward": decorated})()
    plain, fast = twins(nn.Sequential(inner, nn.ReLU()))
    assert_same_results(plain, fast, sequences())
    assert fusions(fast) == {"0.norm": "silu", "0.other": None}


def test_a_decorator_that_uses_its_function_gets_the_original():
    def forward(self, x):
        return self.silu(self.norm(x))

    def wrapper(self, x):
        forward.calls += scales[forward]
        return forward(self, x)

    forward.calls, scales = 0, {forward: 2}
    fast = twins(type("Model", (Parts,), {"forward": functools.wraps(forward)(wrapper)})())[1]
    fast(sequences())
    assert (forward.calls, fusions(fast)["norm"]) == (2, "silu")


def test_a_decorator_that_hides_its_function_is_named():
    def hiding(forward):
        table = {"forward": forward}
        return functools.wraps(forward)(lambda self, x: table["forward"](self, x))

    plain, fast = twins(type("Model", (Block,), {"forward": hiding(Block.forward)})())
    assert_same_results(plain, fast, sequences())
    assert f"has a decorator that cannot be followed ({__file__}:" in ridgeline.explain(fast)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_an_annotation_that_only_the_type_checker_can_read(tmp_path):
    source = (
        "class Model(Parts):\n    def forward(self, x: Unknown) -> Unknown:\n"
        "        y: Unknown = self.norm(x)\n        return self.relu(y)\n"
    )
    plain, fast = twins(define(tmp_path / "model.py", source)())
    assert_same_results(plain, fast, sequences())
    assert fusions(fast)["norm"] == "relu"


def test_any_failure_leaves_the_module_plain(tmp_path, monkeypatch):
    monkeypatch.setattr(rewrite.Rewriter, "block", lambda *_: 1 / 0)
    source = "class Model(Parts):\n    def forward(self, fails):\n        return self.norm(fails)\n"
    plain, fast = twins(define(tmp_path / "model.py", source)())
    assert_same_results(plain, fast, sequences())
    assert "Model.forward could not be read: ZeroDivisionError" in ridgeline.explain(fast)


def test_a_dropped_class_is_freed():
    kind = type("Dropped", (Block,), {})
    model = kind()
    model.other = type("DroppedNorm", (nn.GroupNorm,), {})(2, 4)
    model.conv = nn.utils.parametrizations.weight_norm(type("Conv", (nn.Conv1d,), {})(4, 4, 1))
    classes = [weakref.ref(c) for c in (kind, type(model.other), type(model.conv).__bases__[0])]
    ridgeline.accelerate(model.double())(sequences())
    del kind, model
    gc.collect()
    assert [each() for each in classes] == [None] * 3
