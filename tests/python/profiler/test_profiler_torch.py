"""Backward time, hints and compiled code, on either device, and `compat.ScriptProfile`."""

import copy
import gc
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ridgeline
from profiles import MS, python, row, write
from ridgeline.compat import ScriptProfile
from ridgeline.profiler import LineProfile


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        time.sleep(ctx.seconds)
        return grad, None


def two_slow_lines(x):
    long = Slow.apply(x, 0.2)
    return Slow.apply(long, 0.02)


def assert_each_has_its_own(profile, passes=1):
    long, short = row(profile, "long ="), row(profile, "return Slow")
    assert 20 * passes * MS <= short.backward_ns < 200 * passes * MS <= long.backward_ns
    assert long.backward_ns < 380 * passes * MS


def test_each_layer_has_its_own_backward_time(device):
    first, second = nn.Linear(512, 2048, device=device), nn.Linear(2048, 512, device=device)
    x = torch.randn(1024, 512, device=device)
    with LineProfile() as profile:
        wide = first(x)
        bent = nn.functional.gelu(wide)
        narrow = second(bent)
        loss = narrow.sum()
        loss.backward()
    lines = [row(profile, start) for start in ("wide", "bent", "narrow")]
    assert all(line.backward_ns > 0 for line in lines)
    assert row(profile, "loss.backward").backward_ns == 0
    assert sum(line.backward_ns for line in lines) <= row(profile, "loss.backward").time_ns
    if device == "cuda":
        wide, bent, narrow = (line.backward_gpu_ns for line in lines)
        assert 0 < bent < wide < narrow  # the first layer's input needs no gradient
        assert profile.report().gpu_ns_without_line == 0


def test_backward_time_goes_to_the_forward_line(device):
    x = torch.ones(2, device=device, requires_grad=True)
    with LineProfile() as profile:
        y = two_slow_lines(x).sum()
    with profile:
        torch.autograd.grad(y, x, retain_graph=True)
        y.backward(retain_graph=True)
    y.backward()
    assert_each_has_its_own(profile, passes=2)
    assert x.grad.tolist() == [2, 2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x = torch.ones(2, requires_grad=True)
    start = time.perf_counter_ns()
    with LineProfile() as profile:
        y = checkpoint(two_slow_lines, x, use_reentrant=reentrant)
        y.sum().backward()
    elapsed = time.perf_counter_ns() - start
    assert_each_has_its_own(profile)
    assert sum(line.backward_ns for line in profile.stats()) <= elapsed
    assert row(profile, "y = checkpoint").backward_ns < 100 * MS


def test_a_graph_from_before_the_profile_goes_to_the_backward_line():
    y = two_slow_lines(torch.ones(2, requires_grad=True)).sum()
    with LineProfile() as profile:
        y.backward()
    assert row(profile, "y.backward").backward_ns >= 220 * MS


def test_a_graph_from_several_threads_gets_a_warning():
    x = torch.ones(2, requires_grad=True)
    with LineProfile() as profile:
        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            halves = [pool.submit(two_slow_lines, x).result() for pool in (first, second)]
        torch.autograd.backward(halves, [x.detach()] * 2)
    assert "several threads" in profile.report().warnings[0]
    assert row(profile, "torch.autograd.backward").backward_ns >= 440 * MS


def test_a_graph_too_old_to_remember_gets_a_warning():
    x = torch.ones(1, requires_grad=True)
    with LineProfile() as profile:
        y = x.neg()
        for _ in range(70_000):
            x.neg()
        y.backward()
    assert "too old" in profile.report().warnings[0]


def test_a_very_deep_graph_gets_a_warning_and_can_be_freed():
    y = x = torch.ones(1, requires_grad=True)
    with LineProfile() as profile:
        for _ in range(70_000):
            y = y.neg()
        y.backward()
    del y
    gc.collect()
    assert x.grad == 1
    assert "too deep" in profile.report().warnings[0]


def test_a_failed_backward_pass_leaves_nothing_behind():
    x = torch.ones(2, requires_grad=True)
    with LineProfile() as profile:
        with pytest.raises(ValueError, match="non-negative"):
            Slow.apply(x, -1).sum().backward()
        two_slow_lines(x).sum().backward()
    assert_each_has_its_own(profile)


def test_a_node_that_is_in_every_pass_does_not_collect_hooks():
    def seconds():
        start = time.perf_counter()
        shared.sum().backward()
        return time.perf_counter() - start

    shared = torch.ones(2, requires_grad=True).neg()
    before = min(seconds() for _ in range(50))
    with LineProfile():
        for _ in range(3000):
            seconds()
    assert min(seconds() for _ in range(50)) < 4 * before


class Block(nn.Module):
    class Custom(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) + 1

    def __init__(self):
        super().__init__()
        self.conv, self.custom = nn.Conv1d(4, 4, 1), self.Custom(4)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 1))
        self.norms = nn.Sequential(nn.GroupNorm(2, 4), nn.BatchNorm1d(4), nn.InstanceNorm1d(4))

    def forward(self, x):
        a = self.conv(x)
        b = self.normed(a)
        c = self.norms(b)
        return self.custom(c)


def test_hints_and_unchanged_results(device):
    model, x = Block().to(device), torch.randn(2, 4, 8, device=device)
    twin = copy.deepcopy(model)
    with LineProfile() as plain:
        model(x).square().sum().backward()
    twin(x).square().sum().backward()
    for found, expected in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad)
    assert {s.source.strip(): s.replaceable for s in plain.stats() if s.replaceable} == {
        "b = self.normed(a)": ("weight norm",),
        "c = self.norms(b)": ("BatchNorm1d", "GroupNorm", "InstanceNorm1d"),
    }
    assert "ridgeline.accelerate replaces weight norm" in plain.dump_string()

    ridgeline.accelerate(model)
    with LineProfile() as fast:
        model(x).sum().backward()
    assert not any(line.replaceable for line in fast.stats())
    assert {line.file for line in fast.stats()} == {__file__}
    assert row(fast, "c = self.norms").backward_ns > 0


@pytest.mark.parametrize("warm", [False, True])
def test_a_compiled_model_is_on_the_calling_line(device, warm):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def model(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend)
    x = torch.randn(8, device=device, requires_grad=True)
    if warm:
        compiled(x)
    with LineProfile() as profile:
        y = compiled(x)
        y.sum().backward()
    assert len(graphs) == 2
    assert not [line for line in profile.stats() if line.function.endswith(".model")]
    assert {line.file for line in profile.stats()} == {__file__}
    assert row(profile, "y = compiled").backward_ns > 0
    assert (row(profile, "y = compiled").gpu_ns > 0) == (device == "cuda")


def test_the_profiler_itself_is_not_compiled():
    def step(x):
        x.sin().sum().backward()

    torch.compiler.reset()
    compiled, x = torch.compile(step, backend="eager"), torch.ones(2, requires_grad=True)
    for _ in range(2):
        compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"), LineProfile() as profile:
        compiled(x)
    assert profile.report().warnings == []
    assert row(profile, "compiled(x)").backward_ns > 0
    decorated = torch.compile(profile(lambda x: x + 1), backend="eager", fullgraph=True)
    assert decorated(x).tolist() == [2, 2]


def test_memory_follows_lines_and_not_steps(device):
    x = torch.ones(4, device=device, requires_grad=True)
    steps = 5000  # the first half fills CUPTI's buffers
    resident_mb = []
    with LineProfile() as profile:
        for _ in range(2):
            for _ in range(steps):
                (x * 2).sin().cos().sum().backward()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            resident_mb.append(pages * resource.getpagesize() / 1e6)
    assert resident_mb[1] - resident_mb[0] < (3 if device == "cuda" else 0.5)
    assert row(profile, "(x * 2)").hits == 2 * steps


def test_pytorch_imported_under_the_profile(tmp_path):
    script = """\
        from ridgeline.profiler import LineProfile
        with LineProfile() as profile:
            import torch
            y = torch.ones(2, requires_grad=True).sum()
            y.backward()
        print([s.line for s in profile.stats() if s.backward_ns])
        """
    assert python(write(tmp_path / "script.py", script)).stdout == "[4]\n"


def test_the_example_finds_the_norms(tmp_path):
    example = Path(__file__).parents[3] / "examples/profile_unet.py"
    text = python(example, tmp_path / "unet.html").stdout.partition("Hottest lines")[2]
    assert re.search(r"x = self.norm\(x\)  <- ridgeline.accelerate replaces InstanceNorm3d", text)


def repeated(x: torch.Tensor) -> torch.Tensor:
    for _ in range(3):
        x = x + 1
    return x


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("scripted", [False, True])
def test_script_profile(scripted):
    if scripted and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    function = torch.jit.script(repeated) if scripted else repeated
    profile = ScriptProfile()
    profile.enable()
    profile.disable()
    assert profile.dump_string() == ""
    profile.enable()
    function(torch.ones(2))
    with pytest.raises(RuntimeError):
        profile.dump_string()
    profile.disable()

    first = repeated.__code__.co_firstlineno
    (stats,) = [s for s in profile._dump_stats() if s.source().starting_lineno() == first]
    assert stats.source().text().splitlines()[2].strip() == "x = x + 1"
    line = stats.line_map()[first + 2]
    assert line.count() >= 3 if scripted else line.count() == 3  # TorchScript counts instructions
    text = profile.dump_string()
    assert re.match(r"Line # +Hits +Time \(ns\) +Line Contents\n=+\n", text)
    assert re.search(rf"{first + 2} +{line.count()} +{line.duration_ns()} +x = x \+ 1", text)
