"""Whatever a `forward` does, its results stay the same, and only what is safe is fused."""

import collections
import contextlib

import pytest
import torch
from parts import Parts, define
from torch.nn import functional

import ridgeline
from model_checks import assert_same_results, fusions, twins

pytestmark = pytest.mark.usefixtures("runtime")

CASES = []


def case(fusion):
    """Registers a forward, with what `norm` must be fused with."""

    def register(forward):
        CASES.append(pytest.param(forward, fusion, id=forward.__name__))
        return forward

    return register


@case("relu")
def nested(self, x):
    return self.relu(self.idle(self.skip(self.norm(self.conv(x)))))


@case("relu")
def inside_another_expression(self, x):
    return torch.cat([self.relu(self.norm(x)), x * 2])


@case("leaky_relu")
def function_with_arguments(self, x):
    y = self.norm(x)
    z = functional.leaky_relu(y, 0.3, inplace=True)
    return z * 2


@case("gelu")
def function(self, x):
    return functional.gelu(self.norm(x))


@case("relu6")
def clamping_function(self, x):
    return functional.hardtanh(self.norm(x), 0, max_val=6)


@case(None)
def other_clamp(self, x):
    return functional.hardtanh(self.norm(x), 0, 1)


@case("hardswish")
def hardswish_function(self, x):
    return functional.hardswish(self.norm(x), inplace=True)


@case("prelu")
def prelu_function(self, x):
    return functional.prelu(self.norm(x), self.prelu.weight)


@case("add and relu")
def method(self, x):
    return (self.norm(x) + x).relu_() * self.conv(x).relu()


@case(None)
def approximate_gelu(self, x):
    return functional.gelu(self.norm(x), approximate="tanh")


@case("add and relu")
def shortcut_computed_in_between(self, x):
    out = self.norm(x)
    out += self.other(self.conv(x))
    return functional.relu(out)


@case("add and relu")
def commuted_add(self, x):
    return self.relu(x + self.norm(x))


@case("add and relu")
def through_a_child(self, x):
    y = self.tail(x)
    y = y + x
    return self.relu(y)


@case(None)
def statistic_read_in_between(self, x):
    y = self.norm(x)
    centred = x - self.norm.running_mean[:, None]
    return functional.relu(y) + centred


@case(None)
def counter_compared_in_between(self, x):
    y = self.norm(x)
    if self.norm.num_batches_tracked > 0:
        y = self.relu(y)
    return y


@case("relu")
def settings_tested_in_between(self, x):
    y = self.norm(x)
    if self.drop.p > 0.9 or self.tail is None:
        x = x * 2
    return self.relu(y), x


@case(None)
def statistic_copied_in_between(self, x):
    y = self.norm(x)
    copied = self.norm.running_mean[[0, 1]]
    return self.relu(y), copied


@case(None)
def users_container_indexed_in_between(self, x):
    table = collections.defaultdict(self.norm.running_mean.clone)
    y = self.norm(x)
    copied = table["mean"]
    return self.relu(y), copied


@case(None)
def statistic_read_after_an_exception(self, x):
    try:
        return self.relu(self.norm(x) + self.narrow(x))
    except RuntimeError:
        return x - self.norm.running_mean[:, None]


@case(None)
def mode_restored_after_an_exception(self, x):
    with contextlib.suppress(RuntimeError), contextlib.ExitStack() as stack:
        stack.callback(self.norm.train, self.training)
        self.norm.eval()
        x = self.relu(self.norm(x) + self.narrow(x))
    return x * 2


@case("silu")
def loop_over_layers(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


@case("relu")
def dropout_in_evaluation_only(self, x):
    return self.relu(self.drop(self.norm(x)))


@case(None)
def second_use(self, x):
    y = self.norm(x)
    return self.silu(y) + y


@case(None)
def second_use_later(self, x):
    y = self.norm(x)
    z = self.relu(y)
    return z, y * 2


@case(None)
def alias(self, x):
    y = kept = self.norm(x)
    y = self.silu(y)
    return y, kept


@case(None)
def alias_through_identity(self, x):
    y = self.norm(x)
    z = self.skip(y)
    z = self.relu(z)
    return z, y


@case(None)
def second_use_next_round(self, x):
    y = self.norm(x)
    for _ in range(2):
        x = x + self.silu(y)
    return x


@case(None)
def seen_by_a_closure(self, x):
    def peek():
        return y * 2

    y = self.norm(x)
    before = peek()
    y = self.silu(y)
    return y, before


@case(None)
def seen_through_locals(self, x):
    y = self.norm(x)
    return self.silu(y), locals()["y"]


@case(None)
def added_in_place_to_the_input(self, x):
    x += self.norm(self.conv(x * 1))
    return self.silu(x)


@case(None)
def input_overwritten_in_between(self, x):
    with torch.no_grad():
        x = x.clone()
    self.norm.requires_grad_(False)
    y = self.norm(x)
    z = self.relu(x)
    y += z
    return self.conv(self.relu(y))


@case("add")
def residual_overwritten_afterwards(self, x):
    residual = x * 2
    y = self.silu(self.norm(x) + residual)
    return y, residual.add_(1)


@case("add")
def same_norm_twice(self, x):
    a = self.norm(x)
    b = self.norm(self.conv(x))
    return b + a


@case(None)
def result_unused(self, x):
    _ = self.norm(x)
    return x * 2


@case("relu")
def result_overwritten(self, x):
    y = self.norm(x * 3)
    y = self.norm(x)
    return self.relu(y)


@case(None)
def broadcast_add(self, x):
    return self.relu(self.norm(x) + x[:1])


@case(None)
def add_of_another_dtype(self, x):
    other = x.float()
    return self.relu(self.norm(x) + other)


@case(None)
def add_a_number(self, x):
    y = self.norm(x)
    y += 1
    return self.relu(y)


@case(None)
def branch_on_its_output(self, x):
    y = self.norm(x)
    if y.sum() > 0:
        y = self.relu(y)
    return y


@case("relu")
def branch_on_data(self, x):
    if x.sum() > 0:
        return self.relu(self.norm(x))
    return self.norm(x)


@case("relu")
def branch_on_mode(self, x):
    y = self.norm(x)
    if self.training:
        y = self.relu(y)
    return y


@case("silu")
def assigned_on_one_path(self, x):
    if self.training:
        y = self.norm(x)
    return self.silu(y) if self.training else x * 2


@case(None)
def mode_changed_in_between(self, x):
    y = self.norm(x)
    self.norm.eval()
    return self.relu(y)


@case(None)
def no_grad_in_between(self, x):
    y = self.norm(x)
    with torch.no_grad():
        z = self.silu(y)
    return z * x


@case("relu")
def inside_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        x = self.norm(x)
        x = self.relu(x)
    return x * 2


@case(None)
def leaving_no_grad(self, x):
    with torch.no_grad():
        y = self.norm(x)
    return self.silu(y) * x


@case(None)
def exception_swallowed(self, x):
    with contextlib.suppress(TypeError):
        x = self.norm(x)
        x = self.relu(x, x)
    return x


@case("relu")
def early_exit(self, x):
    for layer in self.layers:
        x = layer(x)
        if layer is self.skip:
            break
    return self.relu(self.norm(x))


@pytest.mark.parametrize(("forward", "fusion"), CASES)
def test_forward(forward, fusion):
    plain, fast = twins(type("Model", (Parts,), {"forward": forward})())
    x = torch.randn(3, 4, 5, dtype=torch.float64)
    for signed in (x, -x):
        assert_same_results(plain, fast, signed)
    assert fusions(fast)["norm"] == fusion


class Private(Parts):
    def __init__(self):
        super().__init__()
        self.__scale = 2

    def forward(self, x, /, shift=1.0, *rest, twice=False, **more):
        return self.__block(x) * self.__scale + shift + twice + len(rest) + len(more)

    def __block(self, x):
        return self.relu(self.norm(x))


class Derived(Private):
    def forward(self, x):
        return self.silu(self.other(super().forward(x, 2.0, None, twice=True, extra=1)))


def test_private_names_super_and_signatures():
    x = torch.randn(3, 4, 5, dtype=torch.float64)
    for kind, name, fusion in ((Private, "norm", "relu"), (Derived, "other", "silu")):
        plain, fast = twins(kind())
        assert_same_results(plain, fast, x)
        assert fusions(fast)[name] == fusion


SOURCE = "class Model(Parts):\n    def forward(self, x):\n        return self.relu(self.norm(x))\n"


@pytest.mark.parametrize(
    ("on_disk", "reason"),
    [(SOURCE.replace("relu", "silu"), "differs from its source file"), ("", "has no source")],
)
def test_source_must_be_what_is_running(tmp_path, on_disk, reason):
    model = define(tmp_path / "model.py", SOURCE.replace("Model(", f"Model( # {reason}\n"))
    (tmp_path / "model.py").write_text(on_disk.replace("Model(", "Model(\n"))
    plain, fast = twins(model())
    assert_same_results(plain, fast, torch.randn(3, 4, 5, dtype=torch.float64))
    assert f"alone (channels-first): Model.forward {reason}" in ridgeline.explain(fast)


def test_errors_point_at_the_users_line(tmp_path):
    fast = ridgeline.accelerate(define(tmp_path / "model.py", SOURCE)())
    with pytest.raises(ValueError, match="weight must have the shape") as caught:
        fast(torch.randn(3, 5, 5))
    frames = [(entry.path.name, entry.lineno + 1) for entry in caught.traceback]
    assert ("model.py", 3) in frames
