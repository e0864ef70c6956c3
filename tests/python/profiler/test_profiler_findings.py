"""Each trouble is planted in a loop, and timed there without the profiler's help."""

import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ridgeline
from ridgeline.profiler import LineProfile

SKIP, STEPS = 3, 10
PAUSE = 0.01


class Stopwatch:
    """The share of the measured steps that its blocks take, with their GPU work."""

    def __init__(self, device):
        self.on_gpu, self.spans = device == "cuda", []

    def now(self):
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start, end):
        if not self.on_gpu:
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    @contextlib.contextmanager
    def __call__(self):
        start = self.now()
        yield
        self.spans.append((start, self.now()))

    def share(self):
        spans = self.spans[SKIP - 1 : SKIP + STEPS]
        return sum(self.between(*span) for span in spans[1:]) / self.between(
            spans[0][1], spans[-1][1]
        )


class Busy(nn.Module):
    """Keeps its device busy for about `PAUSE`."""

    def forward(self, x):
        torch.cuda._sleep(20_000_000) if x.is_cuda else time.sleep(PAUSE)
        return x


def report_of(loop):
    with LineProfile(skip=SKIP, steps=STEPS) as profile:
        loop()
    report = profile.report()
    assert (report.steps, report.warnings) == (STEPS, [])
    return report


def assert_first(report, kind, share, source):
    first = report.findings[0]
    assert (first.kind, first.share) == (kind, pytest.approx(share, rel=0.2))
    assert source in report.sources[first.file][first.line]
    assert first.text.split(".")[0] in report.dump_string().partition("\n\n")[0]


def assert_healthy(report):
    assert report.findings == []
    assert report.dump_string().startswith("The run looks healthy")


@pytest.mark.parametrize("loader", ["DataLoader", "for item", "next(", "get_batch("])
def test_input(device, loader):
    model, watch = nn.Sequential(nn.Linear(4, 4), Busy()).to(device), Stopwatch("cpu")

    def load(pause):
        with watch():
            if pause:  # even sleep(0) gives a busy machine's core away
                time.sleep(pause)
        return torch.ones(4)

    def loop(pause):
        pauses = [pause] * (SKIP + STEPS)
        if loader == "DataLoader":
            batches = DataLoader(pauses, collate_fn=lambda batch: load(*batch))
        else:
            batches = map(load, pauses)
        get_batch = batches.__iter__().__next__
        for item in pauses if "(" in loader else batches:
            if loader == "next(":
                item = next(batches)
            elif loader == "get_batch(":
                item = get_batch()
            model(item.to(device)).sum().item()

    report = report_of(lambda: loop(PAUSE))
    assert_first(report, "input", watch.share(), loader.replace("DataLoader", "for item"))
    assert ("num_workers from 0" in report.findings[0].text) == (loader == "DataLoader")
    assert_healthy(report_of(lambda: loop(0)))


def test_a_generator_that_runs_a_model_is_not_loading_data():
    encoder, decoder = Busy(), nn.Sequential(Busy())

    def loop():
        for features in (encoder(torch.ones(4)) for _ in range(SKIP + STEPS)):
            decoder(features)

    report = report_of(loop)
    assert_healthy(report)
    assert [layer.calls for layer in report.layers] == [STEPS] * 3


def test_much_time_outside_the_model_is_not_called_healthy():
    model = nn.Linear(4, 4)
    report = report_of(lambda: [model(Busy().forward(torch.ones(4))) for _ in range(SKIP + STEPS)])
    assert re.match(r"There is no finding, but \d+% of the time is outside", report.dump_string())


def test_threads_take_no_share_above_the_whole():
    model, x = nn.GroupNorm(8, 64), torch.randn(4, 64, 128, 128)
    with ThreadPoolExecutor(4) as pool:
        report = report_of(lambda: list(pool.map(model, [x] * 20)))
    assert (report.findings[0].kind, report.findings[0].share <= 1) == ("norms", True)


@pytest.mark.parametrize("kind", ["GroupNorm", "LayerNorm"])
def test_norms(device, kind):
    side = 2048 if device == "cuda" else 128
    norm = nn.GroupNorm(8, 64) if kind == "GroupNorm" else nn.LayerNorm(side)
    x, watch = torch.randn(4, 64, side, side, device=device), Stopwatch(device)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = norm.to(device)

        def forward(self, x):
            x = x.neg()
            with watch():
                return self.norm(x)

    @torch.no_grad()
    def loop():
        for _ in range(SKIP + STEPS):
            model(x)

    model = Model()
    report = report_of(loop)
    assert_first(report, "norms", watch.share(), "self.norm(x)")
    assert f"<- ridgeline.accelerate replaces {kind} (all norms: " in report.dump_string()
    ridgeline.accelerate(model)
    assert "norms" not in [finding.kind for finding in report_of(loop).findings]


def test_cheap_norms_get_no_finding_and_their_hint_gives_their_share():
    model = nn.Sequential(nn.GroupNorm(2, 4), Busy(), Busy())
    report = report_of(lambda: [model(torch.ones(1, 4, 2)) for _ in range(SKIP + STEPS)])
    assert_healthy(report)
    assert re.search(r"replaces GroupNorm \(all norms: \d\.\d% of the time", report.dump_string())


def test_optimiser(device):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(60))).to(device)
    x, watch = torch.ones(4, device=device), Stopwatch(device)

    def loop(**options):
        optimiser = torch.optim.AdamW(model.parameters(), **options)
        model(x).sum().backward()
        for _ in range(SKIP + STEPS):
            model[:20](x).sum().backward()
            with watch():
                optimiser.step()

    report = report_of(lambda: loop(foreach=False))
    assert_first(report, "optimiser", watch.share(), "optimiser.step()")
    assert "fused=True to AdamW" in report.findings[0].text
    assert "optimiser" not in [each.kind for each in report_of(lambda: loop(fused=True)).findings]


def test_a_fused_optimisers_time_is_not_charged_to_another():
    large, small = (nn.Parameter(torch.ones(size)) for size in (1 << 23, 1))
    large.grad, small.grad = large.detach().clone(), small.detach().clone()
    fused, plain = torch.optim.Adam([large], fused=True), torch.optim.SGD([small])

    def loop():
        for _ in range(SKIP + STEPS):
            fused.step()
            plain.step()

    assert report_of(loop).findings == []


def unprofiled_seconds(loop):
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        loop()
        torch.cuda.synchronize()
    return time.perf_counter() - start


@pytest.mark.gpu
def test_host():
    model, x = Busy(), torch.ones(4, device="cuda")

    def loop(pause):
        for _ in range(SKIP + STEPS):
            time.sleep(pause)
            model(x)

    slow, fast = (lambda: loop(3 * PAUSE)), (lambda: loop(PAUSE / 4))
    share = 1 - unprofiled_seconds(fast) / unprofiled_seconds(slow)
    report = report_of(slow)
    assert_first(report, "host", share, "time.sleep(pause)")
    assert report.steady.idle_ns / report.steady.time_ns == pytest.approx(share, rel=0.2)
    assert_healthy(report_of(fast))


@pytest.mark.gpu
@pytest.mark.parametrize("stall", ["item", "cpu", "upload"])
def test_wait(stall):
    model, x, host = Busy(), torch.ones(4, device="cuda"), torch.ones(4)
    read = {
        "item": lambda y: y[0].item(),
        "cpu": lambda y: y.cpu(),
        "upload": lambda y: host.cuda(),
    }

    def loop(use):
        for _ in range(SKIP + STEPS):
            time.sleep(0.7 * PAUSE)
            use(model(x))

    slow, fast = (lambda: loop(read[stall])), (lambda: loop(torch.neg))
    share = 1 - unprofiled_seconds(fast) / unprofiled_seconds(slow)
    assert_first(report_of(slow), "wait", share, stall)
    assert_healthy(report_of(fast))


@pytest.mark.gpu
def test_what_the_gpus_work_hides_is_no_finding():
    model, x = Busy(), torch.ones(4, device="cuda")

    def loop():
        for _ in map(time.sleep, [PAUSE / 2] * (SKIP + STEPS)):
            model(x)

    def waiting_loop():
        for _ in range(SKIP + STEPS):
            model(x)[0].item()

    for each in (loop, waiting_loop):
        report = report_of(each)
        assert_healthy(report)
        expected_ns = unprofiled_seconds(each) * 1e9 * STEPS / (SKIP + STEPS)
        assert report.steady.time_ns == pytest.approx(expected_ns, rel=0.1)
    assert sum(line.wait_ns for line in report.lines) > 0.8 * report.time_ns
